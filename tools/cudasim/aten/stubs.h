// Stand-ins for the kernels that ATen reaches by a table of function pointers, not through the dispatcher.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/native/Copy.h>
#include <c10/cuda/CUDAGuard.h>

#include "aliases.h"

namespace cudasim {
namespace {

at::native::copy_fn torchs_copy;

// torch's own function handles a copy between devices, with its temporaries, its waits and its checks.
void copy(at::TensorIterator& iterator, bool non_blocking) {
  if (iterator.device(0) != iterator.device(1)) return torchs_copy(iterator, non_blocking);
  c10::cuda::CUDAGuard selected(iterator.device(0));
  Aliases aliases;
  Work work = [to = aliases.of(iterator.tensor(0)), from = aliases.of(iterator.tensor(1))] {
    BareCpu bare;
    return to.copy_(from), cost_us(to.nbytes() + from.nbytes());
  };
  C10_CUDA_CHECK(submit(c10::cuda::getCurrentCUDAStream(), "aten::copy_", work));
}

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

template <size_t N>
Gradients gradients(const Tensor& dy, const Tensor& x, const Tensor& w, IntArrayRef stride,
                    IntArrayRef padding, IntArrayRef dilation, std::optional<IntArrayRef> output_padding,
                    int64_t groups, std::array<bool, N> wanted, bool is_cudnn) {
  static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("cudasim::convolution_gradients", "");
  Stack stack{dy,
              x,
              w,
              stride,
              padding,
              dilation,
              output_padding,
              groups,
              wanted[0],
              wanted[1],
              N > 2 && wanted.back(),
              is_cudnn};
  op.callBoxedForDispatchKey(DispatchKey::CUDA, stack);
  auto result = [&](int at) { return stack[at].isTensor() ? stack[at].toTensor() : Tensor(); };
  return {result(0), result(1), result(2)};
}

std::tuple<Tensor, Tensor> first_two(Gradients all) { return {std::get<0>(all), std::get<1>(all)}; }

void replace_stubs() {
  using namespace at::native;
  using T = const Tensor&;
  using I = IntArrayRef;
  using Two = std::array<bool, 2>;
  using Three = std::array<bool, 3>;

  // A stub holds nothing but its table.
  torchs_copy = reinterpret_cast<copy_fn>(reinterpret_cast<DispatchStubImpl*>(&copy_stub)->cuda_dispatch_ptr);
  copy_stub.set_cuda_dispatch_ptr(copy);

  cudnn_convolution_backward_stub.set_cuda_dispatch_ptr(
      [](T x, T dy, T w, I padding, I stride, I dilation, int64_t groups, bool, bool, bool, Two wanted) {
        return first_two(gradients(dy, x, w, stride, padding, dilation, {}, groups, wanted, true));
      });
  cudnn_convolution_transpose_backward_stub.set_cuda_dispatch_ptr([](T x, T dy, T w, I padding, I spare,
                                                                     I stride, I dilation, int64_t groups,
                                                                     bool, bool, bool, Two wanted) {
    return first_two(gradients(dy, x, w, stride, padding, dilation, spare, groups, wanted, true));
  });
  conv_depthwise2d_backward_stub.set_cuda_dispatch_ptr(
      [](T dy, T x, T w, I, I stride, I padding, I dilation, Two wanted) {
        return first_two(gradients(dy, x, w, stride, padding, dilation, {}, x.size(1), wanted, false));
      });
  auto plain = [](T dy, T x, T w, I, I stride, I padding, I dilation, Three wanted) {
    return gradients(dy, x, w, stride, padding, dilation, {}, x.size(1) / w.size(1), wanted, false);
  };
  conv_depthwise3d_backward_stub.set_cuda_dispatch_ptr(plain);
  slow_conv_dilated2d_backward_stub.set_cuda_dispatch_ptr(plain);
  slow_conv_dilated3d_backward_stub.set_cuda_dispatch_ptr(plain);
  auto transposed = [](T dy, T x, T w, I, I stride, I padding, I spare, I dilation, Three wanted) {
    return gradients(dy, x, w, stride, padding, dilation, spare, 1, wanted, false);
  };
  slow_conv_transpose2d_backward_stub.set_cuda_dispatch_ptr(transposed);
  slow_conv_transpose3d_backward_stub.set_cuda_dispatch_ptr(transposed);
}

}  // namespace
}  // namespace cudasim
