// Runs a warp at a time, with a fibre for each lane. The kernels use no shared memory and no block
// barrier, so warps never wait for each other.
#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/gpu/vendor.h"

#if !defined(__x86_64__) || !defined(__linux__)
#error "The simulator's fibres are written for x86-64 Linux."
#endif

// Saves the callee-saved registers and the stack pointer in `from`, and resumes `to`. Ten times
// as fast as swapcontext, which makes a system call.
extern "C" void jaxdeform_switch_fibre(void** from, void* to);
asm(R"(
  .pushsection .text
  .local jaxdeform_switch_fibre
jaxdeform_switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace jaxdeform::gpu::simulator {
namespace {

enum Order { kForward, kReversed, kShuffled };

struct Settings {
  int warp_size = 32;
  int order = kForward;
  unsigned seed = 0;
  bool vector_atomics = true;
  bool fail_launches = false;
} settings;

constexpr int kMaxWarp = 64;
constexpr size_t kStackWords = 32 << 10;

class Warp {
 public:
  Warp() {
    for (int lane = 0; lane < kMaxWarp; ++lane) {
      // Not a multiple of the page size, or all stacks would share the same cache sets.
      void** top = stacks_.get() + (lane + 1) * kStackWords - lane * 8;
      top[-2] = reinterpret_cast<void*>(&LaneMain);  // Where the first switch returns to.
      fibres_[lane] = top - 8;
    }
  }

  static Warp& Current() {
    thread_local Warp warp;
    return warp;
  }

  // False if some lanes waited in a shuffle for others that had returned.
  bool Run(int64_t first_thread, const std::vector<int>& lanes,
           const std::function<void(int64_t)>& body) {
    body_ = &body;
    first_thread_ = first_thread;
    std::fill_n(finished_, kMaxWarp, false);
    bool converged = true;
    for (size_t running = lanes.size(); running > 0; step_ ^= 1) {
      for (const int lane : lanes) {
        if (finished_[lane]) continue;
        lane_ = lane;
        jaxdeform_switch_fibre(&scheduler_, fibres_[lane]);
        running -= finished_[lane];
      }
      converged &= running == 0 || running == lanes.size();
    }
    return converged;
  }

  int lane() const { return lane_; }

  // Two sets of offers, because a lane may make its next before the others have read this one.
  const uint64_t* Exchange(uint64_t value) {
    uint64_t* const offers = offers_[step_];
    offers[lane_] = value;
    jaxdeform_switch_fibre(&fibres_[lane_], scheduler_);
    return offers;
  }

 private:
  static void LaneMain() {
    for (Warp& warp = Current();;) {
      (*warp.body_)(warp.first_thread_ + warp.lane_);
      warp.finished_[warp.lane_] = true;
      jaxdeform_switch_fibre(&warp.fibres_[warp.lane_], warp.scheduler_);
    }
  }

  std::unique_ptr<void*[]> stacks_{new void*[kMaxWarp * kStackWords]};
  void* fibres_[kMaxWarp];
  void* scheduler_ = nullptr;
  const std::function<void(int64_t)>* body_ = nullptr;
  int64_t first_thread_ = 0;
  int lane_ = 0, step_ = 0;
  bool finished_[kMaxWarp] = {};
  uint64_t offers_[2][kMaxWarp] = {};
};

std::vector<int> Ordered(int count, std::mt19937& random) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (settings.order == kReversed) std::reverse(items.begin(), items.end());
  if (settings.order == kShuffled) std::shuffle(items.begin(), items.end(), random);
  return items;
}

}  // namespace

int Lane() { return Warp::Current().lane(); }
bool HasVectorAtomics() { return settings.vector_atomics; }

const uint64_t* Exchange(uint64_t value, int* warp_size) {
  if (warp_size) *warp_size = settings.warp_size;
  return Warp::Current().Exchange(value);
}

const char* Run(int64_t first_block, int64_t blocks, const std::function<void(int64_t)>& body) {
  if (settings.fail_launches) return "no kernel image is available for execution on the device";
  std::mt19937 random(settings.seed + first_block);
  const int size = settings.warp_size;
  for (const int warp : Ordered(blocks * kBlockSize / size, random)) {
    if (!Warp::Current().Run(first_block * kBlockSize + warp * size, Ordered(size, random), body)) {
      return "the lanes of a warp disagree on their shuffles";
    }
  }
  return nullptr;
}

// For ctypes, between computations.
extern "C" [[gnu::visibility("default")]] void jaxdeform_configure_simulator(
    int warp_size, int order, unsigned seed, int vector_atomics, int fail_launches) {
  settings = {warp_size, order, seed, vector_atomics != 0, fail_launches != 0};
}

}  // namespace jaxdeform::gpu::simulator
