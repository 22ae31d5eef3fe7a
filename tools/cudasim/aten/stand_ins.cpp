// Replaces each of ATen's CUDA kernels with one that runs the CPU's kernel on the same bytes.
//
// All that lies above the kernels stays torch's own: the caching allocator, streams, autograd, autocast, and
// the choice among cuDNN and the native convolutions. An operator `cudasim::NAME` (see operators.py) takes
// the place of the CPU's `aten::NAME` where that is missing or behaves in another way.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/library.h>

#include <sstream>
#include <unordered_set>

#include "stubs.h"

namespace cudasim {
namespace {

// Replaces each tensor in a value, in lists too.
// `isOptionalTensorList` misses the lists that TorchScript makes.
bool is_index_list(const IValue& value) {
  return value.isList() && value.toList().elementType()->kind() == c10::TypeKind::OptionalType;
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !is_index_list(value)) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

void for_tensors(const IValue& value, const std::function<void(const Tensor&)>& visit) {
  map_tensors(value, [&](const Tensor& tensor) { return visit(tensor), tensor; });
}

size_t span_bytes(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// Draws the CPU's random numbers from a seed, and leaves its own generator as it was.
class Seeded {
 public:
  explicit Seeded(uint64_t seed) { generator.set_current_seed(seed); }
  ~Seeded() { generator.set_state(before); }

 private:
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Tensor before = generator.get_state();
};

class StandIn : public c10::OperatorKernel {
 public:
  // `takes_cpu_scalars` is for the operators that go by TensorIterator's rule: a CPU tensor with no axes may
  // be read.
  StandIn(c10::OperatorHandle on_cpu, bool takes_cpu_scalars)
      : on_cpu(on_cpu), takes_cpu_scalars(takes_cpu_scalars) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const auto& declared = op.schema().arguments();
    Stack given(stack->end() - declared.size(), stack->end());
    stack->resize(stack->size() - declared.size());
    c10::Device device = common_device(op, given);
    c10::cuda::CUDAGuard selected(device);
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    if (waits_for_device(op, given)) c10::cuda::stream_synchronize(stream);

    std::function<uint64_t()> seed;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) seed = next_seed(given);
    BareCpu bare;
    Aliases aliases;
    Stack arguments = on_host(given, aliases), results;
    double us = modelled_us(op, given);
    // Where each new result lies, in order. A replay writes them there again.
    auto places = std::make_shared<std::vector<void*>>();

    auto compute = [on_cpu = on_cpu, seed](Stack values) {
      BareCpu bare;
      std::optional<Seeded> seeded;
      if (seed) seeded.emplace(seed());
      on_cpu.callBoxed(&values);
      return values;
    };
    Work first = [&] {
      results = compute(arguments);
      aliases.follow_resizes();
      for (IValue& result : results)
        result = map_tensors(result, [&](const Tensor& tensor) {
          Tensor own = aliases.original_of(tensor);
          if (own.defined()) return places->push_back(nullptr), own;
          own =
              at::detail::empty_strided_cuda(tensor.sizes(), tensor.strides(), tensor.scalar_type(), device);
          places->push_back(host_address(own.data_ptr()));
          if (places->back()) memcpy(places->back(), tensor.const_data_ptr(), span_bytes(tensor));
          return own;
        });
      // An argument that was resized has moved.
      if (is_capturing(stream)) arguments = on_host(given, aliases = Aliases());
      return us;
    };
    auto kept = std::make_shared<Stack>();
    Work again = [=] {
      size_t at = 0;
      for (const IValue& result : compute(*kept))
        for_tensors(result, [&](const Tensor& tensor) {
          if (void* place = places->at(at++)) memcpy(place, tensor.const_data_ptr(), span_bytes(tensor));
        });
      return us;
    };
    C10_CUDA_CHECK(submit(stream, op.schema().name(), first, again));
    *kept = std::move(arguments);
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  c10::OperatorHandle on_cpu;
  bool takes_cpu_scalars;

  c10::Device common_device(const c10::OperatorHandle& op, const Stack& given) const {
    std::optional<c10::Device> device;
    for (const IValue& value : given) {
      if (!device && value.isDevice()) device = value.toDevice();
      for_tensors(value, [&](const Tensor& tensor) {
        if (!device && tensor.is_cuda()) device = tensor.device();
      });
    }
    if (!device || !device->has_index()) device = c10::Device(c10::kCUDA, c10::cuda::current_device());
    for (size_t at = 0; at < given.size(); at++) {
      const c10::Argument& argument = op.schema().arguments()[at];
      bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      for_tensors(given[at], [&](const Tensor& tensor) {
        bool is_scalar = takes_cpu_scalars && tensor.dim() == 0 && !is_written;
        TORCH_CHECK(
            tensor.device() == *device || (tensor.is_cpu() && (is_scalar || is_index_list(given[at]))),
            "Expected all tensors to be on the same device, but found at least two devices, ", *device,
            " and ", tensor.device(), "! (when checking argument ", argument.name(), " of ",
            op.operator_name(), ")");
      });
    }
    return *device;
  }

  // A real kernel must wait where the host needs a value, or the size of a result, or copies indices over.
  static bool waits_for_device(const c10::OperatorHandle& op, const Stack& given) {
    bool indexes = false, waits = false;
    for (const IValue& value : given)
      if (is_index_list(value)) {
        indexes = true;
        for_tensors(
            value, [&](const Tensor& index) { waits |= index.scalar_type() == at::kBool || index.is_cpu(); });
      }
    if (indexes) return waits;
    // Told the size of its result, this one need not ask.
    if (op.schema().name() == "aten::repeat_interleave") return given.back().isNone();
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  }

  // Advances the CUDA generator as a real kernel would, and refuses the CPU's. A replay reads the graph's
  // state.
  static std::function<uint64_t()> next_seed(const Stack& given) {
    std::optional<at::Generator> named;
    for (const IValue& value : given)
      if (value.isGenerator()) named = value.toGenerator();
    auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        named, at::cuda::detail::getDefaultCUDAGenerator());
    std::lock_guard<std::mutex> lock(generator->mutex_);
    return [state = generator->philox_cuda_state(4)] {
      auto read = [&](auto own) {
        return state.captured_ ? *static_cast<uint64_t*>(host_address(own.ptr)) : own.val;
      };
      uint64_t offset = read(state.offset_) + (state.captured_ ? state.offset_intragraph_ : 0);
      return ((read(state.seed_) * 0x9e3779b97f4a7c15 >> 17) + offset) * 0xd6e8feb86659fd93 >> 32;
    };
  }

  static Stack on_host(const Stack& given, Aliases& aliases) {
    Stack arguments;
    for (const IValue& value : given) {
      if (value.isGenerator())
        arguments.emplace_back();
      else if (value.isDevice())
        arguments.emplace_back(c10::Device(c10::kCPU));
      else
        arguments.push_back(map_tensors(value, [&](const Tensor& tensor) {
          if (tensor.is_cuda()) return aliases.of(tensor);
          // A kernel gets a CPU scalar's value at its launch.
          return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
        }));
    }
    return arguments;
  }

  static double modelled_us(const c10::OperatorHandle& op, const Stack& given) {
    double bytes = 0;
    for (const IValue& value : given)
      for_tensors(value, [&](const Tensor& tensor) { bytes += tensor.nbytes(); });
    bool convolves = op.schema().name().find("conv") != std::string::npos;
    return cost_us(bytes) + (convolves ? setting("CUDASIM_TORCH_CONV_US", 500) : 0);
  }
};

std::unordered_set<std::string> words_of(const char* text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

bool returns_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

struct Silent : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace cudasim

// `kept` names the operators that launch no kernel of their own, and `unchecked` those that take CPU scalars.
extern "C" void cudasim_replace_kernels(const char* kept, const char* unchecked) {
  using namespace cudasim;
  auto& dispatcher = c10::Dispatcher::singleton();
  auto kept_names = words_of(kept), unchecked_names = words_of(unchecked);
  Silent silent;  // torch warns of a kernel that is overridden.
  c10::WarningUtils::WarningHandlerGuard silenced(&silent);
  std::map<std::string, torch::Library*> libraries;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::string space(name.getNamespace().value_or("")), bare = name.name.substr(space.size() + 2);
    auto op = dispatcher.findSchema(name);
    auto substitute = dispatcher.findSchema({"cudasim::" + bare, name.overload_name});
    if (!op || (space != "aten" && space != "cudasim") || kept_names.count(bare) ||
        returns_view(op->schema()))
      continue;
    if (!substitute && !op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (!libraries[space])
      libraries[space] =
          new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
    auto kernel = std::make_unique<StandIn>(substitute.value_or(*op), unchecked_names.count(bare));
    libraries[space]->impl(c10::toString(name).c_str(),
                           torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
  replace_stubs();
}
