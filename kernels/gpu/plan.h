// Every choice of how a GPU runs a sampling pass. Only the small kernels around the main one, and
// the banded and sorted scatters' own loads, follow from the shapes and the alignment alone.
#pragma once

#include <array>

#include "kernels/choices.h"
#include "kernels/gpu/kernels.h"

namespace jaxdeform::gpu {

// A member named `..._bits` is log2 of the count that its comment describes.
struct Plan {
  KernelSet kernels;
  Scatter scatter = Scatter::kNone;
  bool by_points = false;  // A thread for each sample, as in points.h, rather than groups.h.

  int group_bits = 0;  // Lanes along a row's channels.
  int split_bits = 0;  // Groups among which one query's samples are divided.
  int64_t bundle = 1;  // Adjacent heads that go to adjacent groups. It divides the heads.
  int line_bits = 0;   // Lines in a block's tile of queries; see QueryOrder.

  struct Merged {
    int samples;  // Samples per query in one block.
    int queries, line_bits;
    bool takes_dots;
  } merged = {};
  int band_bits = 0;   // The banded scatter's bands per head.
  int64_t chunks = 0;  // The sorted scatter's chunks per head.

  // The best plan that fits in the workspace. A plan's workspace size never depends on the device,
  // which may be unknown when the call is lowered.
  static Plan For(const Pass&, const Device&, int64_t workspace_bytes, const Choices&);
  static PlanDescription Describe(const Pass&, const Device&, const Choices&);
};

// Enqueues the plan's steps. The workspace is aligned to 16 bytes.
void RunSampling(void* stream, const Pass&, const Plan&, void* workspace);

int64_t WorkspaceBytes(const Pass&, const Plan&);

// Bounds the workspace for one example of a backward pass whose sizes are symbolic. Returns
// {fixed bytes, bytes per element of the data, bytes per sample and sibling}. `corners` is the
// number of rows that a sample reads, and `channels` may be an underestimate.
std::array<int64_t, 3> WorkspaceRates(int item_bytes, bool has_data_gradient, bool is_deterministic,
                                      bool has_softmax, int corners, int64_t channels);

// The most bytes of a convolution's im2col columns that exist at a time.
int64_t ColumnBytes(const Choices&);

}  // namespace jaxdeform::gpu
