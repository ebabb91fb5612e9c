#include <vector>

#include "kernels/gpu/comm/group.h"
#include "kernels/gpu/optim/backend.h"
#include "unittests/cuda/harness/bindings.h"

namespace harness {
namespace {

// A problem, and the part of its state that is on the host.
struct Optimizer {
  optim::Problem problem;
  int64_t calls = 0;
  bool stop_update = false;
  gpu::StepStatus status;
};

template <typename T>
void Read(const py::handle& fields, const char* name, T* field) {
  const py::object value = fields[name];
  if constexpr (std::is_pointer_v<T>) {
    *field = At<std::remove_pointer_t<T>>(value.cast<Address>());
  } else if constexpr (std::is_same_v<T, Span>) {
    *field = SpanOf(value.cast<PySpan>());
  } else if constexpr (std::is_same_v<T, optim::Range>) {
    std::tie(field->begin, field->end) = value.cast<std::pair<int64_t, int64_t>>();
  } else {
    *field = value.cast<T>();
  }
}

#define READ(fields, owner, field) Read(fields, #field, &(owner).field)

optim::Options OptionsOf(const py::handle& fields) {
  optim::Options options;
  options.rule =
      fields["rule"].cast<std::string>() == "AdamW" ? optim::Rule::kAdamW : optim::Rule::kLamb;
  READ(fields, options, max_tensor_norm);
  READ(fields, options.bounds, low);
  READ(fields, options.bounds, high);
  READ(fields, options, max_grad_norm);
  READ(fields, options, clip_after_reduce);
  READ(fields, options, grad_scaled_by_nranks);
  READ(fields, options, use_master_norm);
  READ(fields, options, accumulation_steps);
  return options;
}

optim::GroupBuffers BuffersOf(const py::handle& fields) {
  optim::GroupBuffers group;
  READ(fields, group, weights);
  READ(fields, group, grads);
  READ(fields, group, accumulated);
  READ(fields, group, masters);
  READ(fields, group, shard);
  READ(fields, group, moment1);
  READ(fields, group, moment2);
  READ(fields, group, moment2_max);
  return group;
}

optim::Param ParamOf(const py::handle& fields) {
  optim::Param param;
  READ(fields, param, index);
  READ(fields, param, half);
  READ(fields, param, elements);
  READ(fields, param, rate);
  READ(fields, param, decay);
  READ(fields, param, beta1);
  READ(fields, param, beta2);
  READ(fields, param, epsilon);
  READ(fields, param, clipped);
  READ(fields, param, copy);
  READ(fields, param, model_index);
  READ(fields, param, settings_hash);
  return param;
}

Optimizer* MakeOptimizer(const py::dict& fields, const py::list& groups, const py::list& params) {
  auto optimizer = std::make_unique<Optimizer>();
  optim::Problem& problem = optimizer->problem;
  problem.options = OptionsOf(fields);
  problem.groups = {BuffersOf(groups[0]), BuffersOf(groups[1])};
  for (const py::handle& param : params) problem.params.push_back(ParamOf(param));
  problem.calls = &optimizer->calls;
  problem.stop_update = &optimizer->stop_update;
  READ(fields, problem, nranks);
  READ(fields, problem, nshards);
  READ(fields, problem.partition, part);
  READ(fields, problem.partition, nparts);
  READ(fields, problem.partition, model_size);
  READ(fields, problem, settings_hash);
  READ(fields, problem, beta1_pow);
  READ(fields, problem, beta2_pow);
  READ(fields, problem, shared_beta_pow);
  READ(fields, problem, step);
  READ(fields, problem, learning_rate);
  READ(fields, problem, loss_scale);
  READ(fields, problem, found_inf);
  READ(fields, problem, accumulated_any);
  READ(fields, problem, skip_update);
  READ(fields, problem, grad_norm);
  READ(fields, problem, skipped_steps);
  return optimizer.release();
}

}  // namespace

void BindOptimizer(const py::module_& module) {
  using gpu::GpuGroup;
  py::class_<Optimizer>(module, "Optimizer")
      .def(py::init(&MakeOptimizer))
      .def("workspace_bytes",
           [](Optimizer& self) {
             return BytesAskedBy([&](const gpu::Scratch& scratch) {
               gpu::MakeBackend(self.problem, scratch, &self.status, nullptr);
             });
           })
      .def("skipped_in_a_row", [](const Optimizer& self) { return self.status.skipped_in_a_row(); })
      .def("set_phase",
           [](Optimizer& self, int phase) {
             self.problem.options.phase = static_cast<optim::Phase>(phase);
           })
      .def("set_grads",
           [](Optimizer& self, const std::vector<Address>& grads) {
             for (optim::Param& param : self.problem.params) param.grad = At(grads.at(param.index));
           })
      .def("step", [](Optimizer& self, const PySpan& workspace, Address stream, GpuGroup* world,
                      GpuGroup* shards, GpuGroup* replicas, GpuGroup* parts) {
        const auto backend =
            gpu::MakeBackend(self.problem, Lend(workspace), &self.status, StreamAt(stream));
        optim::Step(self.problem, backend.get(), {world, shards, replicas, parts});
        return !self.stop_update;
      });
}

}  // namespace harness
