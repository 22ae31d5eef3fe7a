// CPU tensors on the bytes of CUDA ones, and the state in which the CPU's kernels run on them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "device.h"

namespace cudasim {

using at::IntArrayRef;
using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Stack = std::vector<IValue>;

// Only the CPU's kernels see what runs within this: no autograd, autocast, mode, tracer or profiler.
struct BareCpu {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard unrecorded;
};

// The aliases own nothing, as a kernel's pointers do not.
class Aliases {
 public:
  Tensor of(const Tensor& tensor) {
    for (const auto& [original, alias] : pairs)
      if (original.is_same(tensor)) return alias;
    c10::Storage& storage = storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      c10::DataPtr bytes(host_address(tensor.storage().data()), c10::Device(c10::kCPU));
      storage = c10::Storage({}, tensor.storage().nbytes(), std::move(bytes), c10::GetCPUAllocator(), true);
    }
    Tensor alias =
        at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), DispatchKey::CPU, tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    alias._set_conj(tensor.is_conj()), alias._set_neg(tensor.is_neg());
    return pairs.emplace_back(tensor, alias).second;
  }

  // Or an undefined tensor.
  Tensor original_of(const Tensor& tensor) const {
    for (const auto& [original, alias] : pairs)
      if (alias.is_same(tensor)) return original;
    return {};
  }

  // A kernel may have resized its `out` argument, and so moved it to the CPU's own memory.
  void follow_resizes() {
    for (const auto& [original, alias] : pairs) {
      bool has_moved = alias.numel() && alias.storage().data() != host_address(original.storage().data());
      if (!has_moved && alias.sizes() == original.sizes() && alias.strides() == original.strides()) continue;
      if (has_moved)
        original.resize_({int64_t(alias.storage().nbytes() / alias.itemsize()) - alias.storage_offset()});
      original.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
      if (has_moved)
        memcpy(host_address(original.storage().data()), alias.storage().data(), alias.storage().nbytes());
    }
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> pairs;
  std::unordered_map<c10::StorageImpl*, c10::Storage> storages;
};

}  // namespace cudasim
