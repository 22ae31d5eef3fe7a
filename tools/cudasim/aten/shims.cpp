// The C++ that AOTInductor writes calls CUDA's matrix products without the dispatcher. These go through it.
#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

using at::Tensor;

extern "C" {

int32_t aoti_torch_cuda_addmm_out(Tensor* out, Tensor* self, Tensor* left, Tensor* right, double beta,
                                  double alpha) {
  return at::addmm_out(*out, *self, *left, *right, beta, alpha), 0;
}

int32_t aoti_torch_cuda_mm_out(Tensor* out, Tensor* left, Tensor* right) {
  return at::mm_out(*out, *left, *right), 0;
}

int32_t aoti_torch_cuda_bmm_out(Tensor* out, Tensor* left, Tensor* right) {
  return at::bmm_out(*out, *left, *right), 0;
}

}  // extern "C"
