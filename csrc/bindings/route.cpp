// The routing operators. They refuse every operand that Python's checks would: the commonest calls
// come here unchecked, and Python only explains a refusal.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <tuple>

#include "bindings/call.h"

namespace fastcaps {
namespace {

constexpr int64_t kMaxPasses = 100;
constexpr int64_t kMaxCount = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxOutputNumbers = int64_t{1} << 24;

// Fills a RouteParams from the arguments that forward and backward share.
class Route {
 public:
  Route(const Tensor& u, const OptionalTensor& weight, const OptionalTensor& query,
        const OptionalTensor& bias, const OptionalTensor& prior, const OptionalTensor& mask,
        int64_t passes, bool over_inputs, bool leaky, bool detach, bool squash, bool allow_tf32)
      : call(u), u_(u) {
    STD_TORCH_CHECK(passes >= 1 && passes <= (squash ? kMaxPasses : 1), "passes must be from 1 to ",
                    kMaxPasses, ", and 1 without squash, got ", passes);
    STD_TORCH_CHECK(!(leaky && over_inputs), "leaky needs a softmax over outputs");
    STD_TORCH_CHECK(!(query && squash), "query needs squash=False");
    p.passes = static_cast<int32_t>(passes);
    p.over_inputs = over_inputs;
    p.leaky = leaky;
    p.detach = detach;
    p.squash = squash;
    p.allow_tf32 = allow_tf32;

    const DType dtype = float_dtype("u", u);
    read_sizes(weight);
    p.u = input_view(u, read_only(u), dtype);
    if (weight) {
      expect_like("weight", *weight, u.scalar_type(), u);
      p.weight = call.contiguous(*weight);
    }
    if (query) p.query = floats("query", *query, per_sample({p.J, p.D}));
    if (bias) p.bias = floats("bias", *bias, {p.J, p.D});
    if (prior) {
      expect_like("prior", *prior, ScalarType::Float, u);
      p.prior = broadcast_view("prior", *prior, per_sample({p.I, p.J}), DType::kFloat32);
    }
    if (mask) {
      expect_like("mask", *mask, ScalarType::Bool, u);
      p.mask = broadcast_view("mask", *mask, per_sample({p.I}), DType::kBool);
    }
  }

  Shape per_sample(std::initializer_list<int64_t> rest) const { return Shape(batch_, rest); }
  Shape per_pass(int64_t size) const { return {p.B * p.passes, p.J, size}; }

  bool prefers_votes() const {
    const auto prefers = call.kernels().prefers_votes;
    return p.votes == Votes::kShared && prefers && prefers(p);
  }

  int64_t votes_worth_saving() const {
    const auto count = call.kernels().votes_worth_saving;
    return count && p.B > 0 ? count(p) : 0;
  }

  const float* floats(const char* name, const Tensor& tensor, const Shape& shape) {
    expect_like(name, tensor, ScalarType::Float, u_);
    expect_shape(name, tensor, shape.sizes());
    return static_cast<const float*>(call.contiguous(tensor));
  }

  // Allocates a result and points `data` at it; an undefined tensor if it is not wanted.
  Tensor output(bool wanted, const Shape& shape, float*& data) const {
    if (!wanted) return Tensor();
    Tensor tensor = allocate(u_, shape.sizes());
    data = static_cast<float*>(tensor.mutable_data_ptr());
    return tensor;
  }

  // The view of u, or of a tensor of its shape.
  View input_view(const Tensor& tensor, void* data, DType dtype) const {
    View view = view_of(tensor.strides().data(), tensor.dim(), data, dtype);
    if (p.votes != Votes::kGiven) std::swap(view.stride_j, view.stride_d);
    return view;
  }

  RouteParams p{};
  Call call;

 private:
  void read_sizes(const OptionalTensor& weight) {
    const Sizes sizes = u_.sizes();
    const int64_t axes = u_.dim() - (weight ? 2 : 3);
    STD_TORCH_CHECK(axes >= 0 && axes <= kMaxBatchAxes, "u must have at most ", kMaxBatchAxes,
                    " batch axes before [I, K] or [I, J, D], got ", to_text(sizes));
    batch_ = sizes.slice(0, axes);
    p.I = sizes[axes];
    p.K = sizes.back();
    if (weight) {
      const int64_t rank = weight->dim();
      STD_TORCH_CHECK(rank == 3 || rank == 4, "weight must have 3 or 4 axes, got ", rank);
      p.votes = rank == 4 ? Votes::kDense : Votes::kShared;
      p.J = weight->size(rank - 3);
      p.D = weight->size(rank - 2);
      expect_shape("weight", *weight, Shape{p.I, p.J, p.D, p.K}.sizes().slice(4 - rank, rank));
    } else {
      p.votes = Votes::kGiven;
      p.J = sizes[axes + 1];
      p.D = p.K;
    }
    STD_TORCH_CHECK(std::min({p.I, p.J, p.K, p.D}) >= 1, "I, J, K and D must be at least 1");
    std::fill_n(p.batch_size, kMaxBatchAxes, 1);
    std::copy(batch_.begin(), batch_.end(), p.batch_size + kMaxBatchAxes - axes);
    p.B = u_.numel() / p.I / p.K / (weight ? 1 : p.J);
    STD_TORCH_CHECK(std::max(p.B, p.I) <= kMaxCount, "B and I must be at most ", kMaxCount);
    STD_TORCH_CHECK(std::max(p.K, p.D) <= kMaxOutputNumbers / p.J,
                    "J * K and J * D must be at most ", kMaxOutputNumbers);
  }

  View view_of(const int64_t* strides, size_t rank, void* data, DType dtype) const {
    View view{data, dtype, {}, 0, 0, 0};
    const size_t axes = batch_.size();
    std::copy_n(strides, axes, view.batch_stride + kMaxBatchAxes - axes);
    int64_t* const rest[] = {&view.stride_i, &view.stride_j, &view.stride_d};
    for (size_t axis = axes; axis < rank; ++axis) *rest[axis - axes] = strides[axis];
    return view;
  }

  View broadcast_view(const char* name, const Tensor& tensor, const Shape& shape, DType dtype) {
    const Sizes want = shape.sizes(), have = tensor.sizes();
    int64_t strides[kMaxRank] = {};
    bool fits = have.size() <= want.size();
    for (size_t axis = 0; fits && axis < have.size(); ++axis) {
      const size_t place = want.size() - have.size() + axis;
      fits = have[axis] == 1 || have[axis] == want[place];
      if (have[axis] != 1) strides[place] = tensor.stride(axis);
    }
    STD_TORCH_CHECK(fits, name, " must broadcast to ", to_text(want), ", got ", to_text(have));
    return view_of(strides, want.size(), read_only(tensor), dtype);
  }

  const Tensor& u_;
  Sizes batch_;
};

// `keep` asks for what backward needs. With `is_real`, no fake kernel has to foresee its shapes,
// and the kernels may choose them.
std::tuple<Tensor, Tensor, Tensor, Tensor> route(Tensor u, OptionalTensor weight,
                                                 OptionalTensor query, OptionalTensor bias,
                                                 OptionalTensor prior, OptionalTensor mask,
                                                 int64_t passes, bool over_inputs, bool leaky,
                                                 bool detach, bool squash, bool allow_tf32,
                                                 bool keep, bool is_real) {
  Route r(u, weight, query, bias, prior, mask, passes, over_inputs, leaky, detach, squash,
          allow_tf32);
  RouteParams& p = r.p;
  if (is_real && r.prefers_votes()) p.tie();
  Tensor out = r.output(true, r.per_sample({p.J, p.D}), p.out);
  Tensor sums = r.output(keep, r.per_pass(p.routed_size()), p.sums);
  Tensor norms = r.output(keep && over_inputs, r.per_pass(2), p.norms);
  const int64_t count = keep && is_real ? r.votes_worth_saving() : 0;
  Tensor votes = r.output(count > 0, {count}, p.saved_votes);
  if (p.B > 0) r.call.kernels().route_forward(p, r.call);
  return {out, sums, norms, votes};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> route_backward(
    Tensor grad, Tensor sums, OptionalTensor norms, OptionalTensor votes, Tensor u,
    OptionalTensor weight, OptionalTensor query, OptionalTensor bias, OptionalTensor prior,
    OptionalTensor mask, int64_t passes, bool over_inputs, bool leaky, bool detach, bool squash,
    bool allow_tf32, bool need_u, bool need_weight, bool need_query, bool need_bias,
    bool need_prior) {
  Route r(u, weight, query, bias, prior, mask, passes, over_inputs, leaky, detach, squash,
          allow_tf32);
  RouteParams& p = r.p;
  STD_TORCH_CHECK(!need_weight || weight, "need_weight needs a weight");
  STD_TORCH_CHECK(!need_query || (query && !detach), "need_query needs a query, not detached");
  STD_TORCH_CHECK(!need_prior || prior, "need_prior needs a prior");
  p.grad_out = r.floats("grad", grad, r.per_sample({p.J, p.D}));
  if (r.prefers_votes() && sums.dim() == 3 && sums.size(2) == p.D) p.tie();
  p.sums = const_cast<float*>(r.floats("sums", sums, r.per_pass(p.routed_size())));
  STD_TORCH_CHECK(norms.has_value() == over_inputs,
                  "norms must come with over_inputs, and only then");
  if (norms) p.norms = const_cast<float*>(r.floats("norms", *norms, r.per_pass(2)));
  if (votes) {
    const float* saved = r.floats("votes", *votes, {r.votes_worth_saving()});
    // A saved-tensor hook can hand them back at any address. Then they are made again.
    if (reinterpret_cast<uintptr_t>(saved) % 64 == 0 && votes->numel() > 0) {
      p.saved_votes = const_cast<float*>(saved);
    }
  }

  const bool need_shared =
      need_weight && p.votes == Votes::kShared && !r.call.kernels().sums_shared_weights;
  const bool need_keys = need_shared && !detach;
  Tensor grad_u = need_u ? allocate_like(u) : Tensor();
  if (need_u) p.grad_u = r.input_view(grad_u, grad_u.mutable_data_ptr(), p.u.dtype);
  Tensor grad_weight = r.output(need_weight && !need_shared,
                                weight ? Shape(weight->sizes(), {}) : Shape{0}, p.grad_weight);
  Tensor grad_query = r.output(need_query, r.per_sample({p.J, p.D}), p.grad_query);
  Tensor grad_prior = r.output(need_prior, r.per_sample({p.I, p.J}), p.grad_prior);
  Tensor grad_s = r.output(need_bias || need_shared, r.per_pass(p.D), p.grad_s);
  Tensor queries = r.output(need_keys, r.per_pass(p.D), p.queries);
  Tensor grad_keys = r.output(need_keys, r.per_pass(p.K), p.grad_keys);
  if (p.B > 0) {
    r.call.kernels().route_backward(p, r.call);
  } else if (grad_weight.defined()) {
    torch::stable::zero_(grad_weight);
  }
  return {grad_u, grad_weight, grad_query, grad_prior, grad_s, queries, grad_keys};
}

#define FASTCAPS_ROUTE_ARGUMENTS                                                         \
  "Tensor u, Tensor? weight, Tensor? query, Tensor? bias, Tensor? prior, Tensor? mask, " \
  "int passes, bool over_inputs, bool leaky, bool detach, bool squash, bool allow_tf32"

template <class Library>
void implement(Library& m) {
  m.impl("route", TORCH_BOX(&route));
  m.impl("route_backward", TORCH_BOX(&route_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastcaps, m) {
  m.def("route(" FASTCAPS_ROUTE_ARGUMENTS
        ", bool keep, bool is_real) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "route_backward(Tensor grad, Tensor sums, Tensor? norms, Tensor? "
      "votes, " FASTCAPS_ROUTE_ARGUMENTS
      ", bool need_u, bool need_weight, bool need_query, bool need_bias, bool need_prior)"
      " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}
STABLE_TORCH_LIBRARY_IMPL(fastcaps, CPU, m) { implement(m); }
STABLE_TORCH_LIBRARY_IMPL(fastcaps, CUDA, m) { implement(m); }

}  // namespace fastcaps
