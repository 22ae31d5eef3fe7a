// Launches a binary of tconv's from the C++ that Inductor writes. It needs only CUDA's driver and
// AOTInductor's stable C interface.

#include <cuda.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace tconv {
namespace {

using torch::aot_inductor::RAIIAtenTensorHandle;

void check(CUresult result) {
  if (result != CUDA_SUCCESS) {
    const char* text = nullptr;
    cuGetErrorString(result, &text);
    throw std::runtime_error(std::string("a kernel of tconv's failed: ") + (text ? text : "unknown error"));
  }
}

int32_t device_of(AtenTensorHandle tensor) {
  int32_t index;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
  return index;
}

void* address(AtenTensorHandle tensor) {
  void* data;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &data));
  return data;
}

// An operand may be a view that lacks the binary's alignment. It then becomes a copy, which the result owns.
RAIIAtenTensorHandle align(AtenTensorHandle& tensor, uintptr_t alignment) {
  if (reinterpret_cast<uintptr_t>(address(tensor)) % alignment == 0) {
    return RAIIAtenTensorHandle();
  }
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone_preserve_strides(tensor, &tensor));
  return RAIIAtenTensorHandle(tensor);
}

RAIIAtenTensorHandle scratch(AtenTensorHandle like, int64_t bytes) {
  AtenTensorHandle made;
  int64_t stride = 1;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(), device_of(like), &made));
  return RAIIAtenTensorHandle(made);
}

class Kernel {
 public:
  Kernel(const char* binary, const char* name, unsigned threads, unsigned shared_bytes)
      : binary_(binary), name_(name), threads_(threads), shared_bytes_(shared_bytes) {}

  // On the current stream of the tensor's device, which the model has made the current device.
  template <typename... Arguments>
  void launch(AtenTensorHandle like, unsigned programs, Arguments... arguments) {
    void* stream;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_of(like), &stream));
    void* pointers[] = {&arguments...};
    check(cuLaunchKernel(
        loaded(), programs, 1, 1, threads_, 1, 1, shared_bytes_, static_cast<CUstream>(stream), pointers, nullptr));
  }

 private:
  CUfunction loaded() {
    CUcontext context;
    check(cuCtxGetCurrent(&context));
    std::lock_guard<std::mutex> held(mutex_);
    if (!functions_.count(context)) {
      CUmodule module;
      CUfunction function;
      check(cuModuleLoadData(&module, binary_));
      check(cuModuleGetFunction(&function, module, name_));
      check(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes_));
      functions_[context] = function;
    }
    return functions_[context];
  }

  const char* binary_;
  const char* name_;
  unsigned threads_, shared_bytes_;
  std::mutex mutex_;
  std::map<CUcontext, CUfunction> functions_;
};

}  // namespace
}  // namespace tconv
