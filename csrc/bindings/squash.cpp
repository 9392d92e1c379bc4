// The squash operators. Results keep the input's order of axes in memory.
#include <torch/csrc/stable/library.h>

#include "bindings/call.h"

namespace fastcaps {
namespace {

// The tensor itself if it is laid out as `model` is, else such a copy.
Tensor laid_out_like(const Tensor& model, const Tensor& tensor) {
  const Sizes sizes = model.sizes(), want = model.strides(), have = tensor.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1 && have[axis] != want[axis]) {
      Tensor copy = allocate_like(model);
      return torch::stable::copy_(copy, tensor);
    }
  }
  return tensor;
}

Tensor run(const Tensor& x, const Tensor* grad, int64_t dim) {
  SquashParams p{};
  p.dtype = float_dtype("x", x);
  STD_TORCH_CHECK(dim >= -x.dim() && dim < x.dim(), "dim must be an axis of x, got ", dim);
  Call call(x);
  Tensor result = allocate_like(x);
  if (x.numel() == 0) return result;

  p.size = result.size(dim);
  p.inner = p.size == 1 ? 1 : result.stride(dim);
  p.outer = x.numel() / p.size / p.inner;
  const Tensor dense_x = laid_out_like(result, x);
  const Tensor dense_grad = grad ? laid_out_like(result, *grad) : dense_x;
  p.x = dense_x.const_data_ptr();
  p.grad = grad ? dense_grad.const_data_ptr() : nullptr;
  p.result = result.mutable_data_ptr();
  call.kernels().squash(p, call);
  return result;
}

Tensor squash(Tensor x, int64_t dim) { return run(x, nullptr, dim); }

Tensor squash_backward(Tensor grad, Tensor x, int64_t dim) {
  expect_like("grad", grad, x.scalar_type(), x);
  expect_shape("grad", grad, x.sizes());
  return run(x, &grad, dim);
}

template <class Library>
void implement(Library& m) {
  m.impl("squash", TORCH_BOX(&squash));
  m.impl("squash_backward", TORCH_BOX(&squash_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcaps, m) {
  m.def("squash(Tensor x, int dim) -> Tensor");
  m.def("squash_backward(Tensor grad, Tensor x, int dim) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fastcaps, CPU, m) { implement(m); }
STABLE_TORCH_LIBRARY_IMPL(fastcaps, CUDA, m) { implement(m); }

}  // namespace fastcaps
