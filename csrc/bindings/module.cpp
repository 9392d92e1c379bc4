// The calls that take no tensors: what was built, and what runs.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <map>

#include "bindings/call.h"
#include "cpu/dispatch.h"
#include "cuda/api.h"

namespace fastcaps {
namespace {

std::vector<std::string> names(const std::vector<const Kernels*>& all) {
  std::vector<std::string> result;
  for (const Kernels* kernels : all) result.emplace_back(kernels->name);
  return result;
}

void use_cpu_kernels(const std::string& name) {
  std::string choices;
  for (const Kernels* kernels : cpu::supported()) {
    if (name == kernels->name) return cpu_kernels.store(kernels);
    choices += (choices.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw pybind11::value_error("FASTCAPS_CPU must name kernels that this processor runs (" +
                              choices + "), got '" + name + "'");
}

std::string describe(bool on_cuda, const std::string& votes, const std::string& dtype,
                     std::array<int64_t, 5> sizes, int passes, bool over_inputs) {
  static const std::map<std::string, Votes> kVotes = {
      {"dense", Votes::kDense}, {"shared", Votes::kShared}, {"given", Votes::kGiven}};
  static const std::map<std::string, DType> kDTypes = {
      {"float32", DType::kFloat32}, {"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16}};
  RouteParams p{};
  p.votes = kVotes.at(votes);
  std::tie(p.B, p.I, p.J, p.D, p.K) = std::tuple_cat(sizes);
  std::fill_n(p.batch_size, kMaxBatchAxes, 1);
  p.batch_size[kMaxBatchAxes - 1] = p.B;
  const int64_t row = p.votes == Votes::kGiven ? p.J * p.D : p.K;
  p.u = {nullptr, kDTypes.at(dtype), {0, 0, 0, p.I * row}, row, row == p.K ? 0 : p.D, 1};
  p.passes = passes;
  p.over_inputs = over_inputs;
  p.squash = true;
  char text[512];
  kernels_for(on_cuda).describe(p, text, sizeof text);
  return text;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.attr("compiler") = __VERSION__;
  m.def("cpu_kernels_built", [] { return names(cpu::built()); });
  m.def("cpu_kernels_supported", [] { return names(cpu::supported()); });
  m.def("cpu_kernels_in_use", [] { return cpu_kernels.load()->name; });
  m.def("use_cpu_kernels", &use_cpu_kernels);
  // Lets tests run another build of the kernels behind the same operators.
  m.def("exchange_cpu_kernels", [](uintptr_t address) {
    return reinterpret_cast<uintptr_t>(cpu_kernels.exchange(reinterpret_cast<Kernels*>(address)));
  });
  m.def("describe", &describe);
#ifdef FASTCAPS_CUDA_BUILD
  m.attr("cuda_build") = FASTCAPS_CUDA_BUILD;
  m.def("cuda_obstacle", &cuda::obstacle);
#else
  m.attr("cuda_build") = "";
  m.def("cuda_obstacle", [](int) {
    return "it was built without its CUDA kernels. Put nvcc on PATH, then run `pip install -e .` "
           "in the fastcaps checkout";
  });
#endif
}

}  // namespace fastcaps
