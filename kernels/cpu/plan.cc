// Chooses the instruction set and the threads, which is all that the simpler kernels need.
#include "kernels/cpu/kernels.h"

namespace jaxdeform::cpu {

Plan PlanResources(double work, int64_t channels, const Machine& machine, const Choices& choices) {
  const std::vector<const Kernels*>& sets = SupportedKernels();
  // Rows of 24, 40... channels are whole vectors for AVX2, and would be padded for AVX-512.
  const bool prefers_narrower =
      sets[machine.widest_set]->float_lanes == 16 && channels > 16 && channels % 16 == 8;
  const Kernels* kernels = sets[machine.widest_set - prefers_narrower];
  for (size_t i = 0; i <= machine.widest_set; ++i) {
    if (choices.isa && *choices.isa == sets[i]->name) kernels = sets[i];
  }
  const int64_t threads = machine.ThreadsFor(work);
  return {kernels, int(choices.threads.Or(threads, [&](auto n) { return n <= machine.threads; }))};
}

void DescribeResources(const Plan& plan, const Machine& machine, const Choices& choices,
                       PlanDescription& text) {
  std::vector<int64_t> counts = {machine.threads};
  for (int64_t count = 1; count < machine.threads; count *= 4) counts.push_back(count);
  text.Add(choices.threads, plan.threads, counts, "XLA's pool has " + ToText(machine.threads));

  // The narrowest of three instruction sets never wins.
  std::vector<std::string> sets;
  for (size_t i = machine.widest_set > 1; i <= machine.widest_set; ++i) {
    sets.push_back(SupportedKernels()[i]->name);
  }
  text.Add(choices.isa, plan.kernels->name, sets,
           "this processor or this build lacks it, or JAXDEFORM_CPU_ISA rules it out");
}

// Only the kernel sees the boxes' sizes, so this takes a bin to read 8 x 8 pixels.
Plan PlanFor(const Pooling& problem, const Machine& machine, const Choices& choices) {
  const double work = 64.0 * problem.vectors.size + problem.data_derivative.size;
  return PlanResources(work, 0, machine, choices);
}

Plan PlanFor(const Labels& pass, const Machine& machine, const Choices& choices) {
  const Sampling& problem = pass.problem;
  const double work = double(problem.batch) * problem.queries * (problem.channels + 16);
  return PlanResources(work, 0, machine, choices);
}

Plan PlanFor(const Prelu& problem, const Machine& machine, const Choices& choices) {
  return PlanResources(4.0 * problem.x.size, 0, machine, choices);
}

PlanDescription DescribeKernel(const Pooling&, const Plan&, const Choices&) {
  return {"separable_pool"};
}
PlanDescription DescribeKernel(const Labels&, const Plan&, const Choices&) {
  return {"copy_labels"};
}
PlanDescription DescribeKernel(const Prelu&, const Plan&, const Choices&) { return {"prelu"}; }

}  // namespace jaxdeform::cpu
