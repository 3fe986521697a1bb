// What the plans need besides their main kernels: the device, and simple sweeps over memory.
#include "kernels/gpu/launch.h"

namespace jaxdeform::gpu {

Device CurrentDevice() {
  Device device = {0, true};
  ThrowIf(GetSmCount(&device.sms));
  return device;
}

bool UseDevice(int ordinal) { return SetDevice(ordinal) == nullptr; }

void Fill(void* stream, Array array, uint8_t byte) {
  ThrowIf(SetBytes(stream, array.data, byte, array.bytes()));
}

void Copy(void* stream, Array from, Array to) {
  ThrowIf(CopyBytes(stream, to.data, from.data, to.bytes()));
}

template <typename T, int kPack>
struct RoundSums {
  Array from, to;

  // It starts from the end, since the last sums are the likeliest to be in L2.
  JD_DEVICE void operator()(int64_t thread) const {
    const int64_t at = to.size - (thread + 1) * kPack;
    if (at < 0) return;
    const auto sums = Pack<float, kPack>::LoadIf(true, from, at);
    float values[kPack];
    JD_UNROLL for (int i = 0; i < kPack; ++i) values[i] = sums[i];
    Pack<T, kPack>::Store(to, at, values);
  }
};

void Round(void* stream, Array from, Array to) {
  if (!AreAligned({from, to}, to.bytes()))
    return Launch(stream, to.size, RoundSums<Any16, 1>{from, to});
  if (to.dtype == DType::kFloat16)
    return Launch(stream, to.size / 8, RoundSums<Float16, 8>{from, to});
  Launch(stream, to.size / 8, RoundSums<BFloat16, 8>{from, to});
}

}  // namespace jaxdeform::gpu
