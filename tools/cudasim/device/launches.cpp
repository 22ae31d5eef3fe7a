// Loads and launches kernels: Triton's through kernels.py, and those that nvcc has compiled into torch.
#include <cxxabi.h>

#include <fstream>
#include <iterator>

#include "state.h"

namespace cudasim {
namespace {

struct Module {
  int device;
  std::string image;
};

struct Function {
  int device, id = 0, threads = 0, most_shared_bytes = DEFAULT_SHARED_BYTES;
  std::string name;
  std::vector<int> parameter_bytes;
};

// A kernel of libtorch_cuda's own. Only the one behind torch.cuda._sleep can be simulated.
cudaError_t launch_native(const void* function, void** parameters, cudaStream_t stream) {
  auto found = state.native_names.find(function);
  const char* name = found == state.native_names.end() ? "?" : found->second;
  if (strstr(name, "spin_kernel")) {
    double us = *static_cast<int64_t*>(parameters[0]) * 1e3 / CLOCK_KHZ;
    return submit(stream, "sleep", [=] { return us; });
  }
  char* readable = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  fprintf(stderr, "cudasim: NOT SIMULATED: the native kernel %.300s\n", readable ? readable : name);
  free(readable);
  return fail(cudaErrorNotSupported);
}

struct CallConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local CallConfiguration pending_call;

}  // namespace

}  // namespace cudasim

using namespace cudasim;

extern "C" {

// ---- For the Python side

void cudasim_connect(Loader load, Executor execute) { state.load = load, state.execute = execute; }

void cudasim_set_dry_run(bool is_on) { state.is_dry_run = is_on; }

// ---- Runtime: the kernels that nvcc has compiled into torch

void** __cudaRegisterFatBinary(void*) { return new void* {}; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  LOCK;
  state.native_names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  return pending_call = {grid, block, shared_bytes, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pending_call.grid, *block = pending_call.block;
  return *shared_bytes = pending_call.shared_bytes, *stream = pending_call.stream, cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** parameters, size_t,
                               cudaStream_t stream) {
  return launch_native(kernel, parameters, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** parameters, size_t,
                             cudaStream_t stream) {
  return launch_native(function, parameters, stream);
}

// ---- Driver: Triton's kernels

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  TRY_DRIVER(enter());
  // The image is an ELF file, whose table of sections follows their contents.
  auto bytes = static_cast<const char*>(image);
  uint64_t table;
  uint16_t entry_bytes, entries;
  if (memcmp(bytes, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  memcpy(&table, bytes + 0x28, 8), memcpy(&entry_bytes, bytes + 0x3a, 2), memcpy(&entries, bytes + 0x3c, 2);
  *module =
      reinterpret_cast<CUmodule>(new Module{context, std::string(bytes, table + entry_bytes * entries)});
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string image(std::istreambuf_iterator<char>(file), {});
  return image.empty() ? CUDA_ERROR_FILE_NOT_FOUND : cuModuleLoadData(module, image.data());
}

CUresult cuModuleUnload(CUmodule module) { return delete reinterpret_cast<Module*>(module), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule from, const char* name) {
  Simulating simulating;
  Module& module = *reinterpret_cast<Module*>(from);
  auto function = std::make_unique<Function>(Function{module.device});
  auto& sizes = function->parameter_bytes;
  sizes.resize(1024);
  function->name = name;
  function->id =
      state.load(module.image.data(), module.image.size(), &function->threads, sizes.data(), sizes.size());
  if (function->id <= 0) return CUDA_ERROR_NOT_SUPPORTED;
  std::erase(sizes, 0);
  return *handle = reinterpret_cast<CUfunction>(function.release()), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                            : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > SHARED_BYTES)
    return CUDA_ERROR_INVALID_VALUE;
  return reinterpret_cast<Function*>(function)->most_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** parameters, void**) {
  if (context < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const Function& function = *reinterpret_cast<Function*>(handle);
  if (function.device != context || stream_of(stream).device != context) return CUDA_ERROR_INVALID_HANDLE;
  if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535 ||
      int(shared_bytes) > function.most_shared_bytes ||
      int(threads_x * threads_y * threads_z) != function.threads)
    return CUDA_ERROR_INVALID_VALUE;
  if (state.is_dry_run) return CUDA_SUCCESS;
  std::vector<uint64_t> values(function.parameter_bytes.size());
  for (size_t at = 0; at < values.size(); at++)
    memcpy(&values[at], parameters[at], function.parameter_bytes[at]);
  return CUresult(submit(stream, function.name, [=, id = function.id, device = context] {
    unsigned grid[] = {x, y, z};
    double us = 0;
    // A crash is reported by every later call, and not by its own launch.
    if (int crash = state.execute(id, device, stream, grid, shared_bytes, values.data(), &us))
      state.sticky = cudaError_t(crash);
    return us;
  }));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, parameters, extra);
}

}  // extern "C"
