// A register-blocked matrix product, for small operands that are already in cache.
#pragma once

#include "kernels/cpu/simd.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A>
class Matmul {
  using S = Simd<A>;
  using Real = typename S::Real;
  static constexpr int kLanes = S::kLanes;
  static constexpr int kWidth = kRegisters / 8;

 public:
  // A kRows x kPanel block of accumulators takes 6 * kRegisters / 8 vector registers, or three
  // quarters of them. The rest hold one row of the right operand and a broadcast of the left.
  static constexpr int kRows = 6, kPanel = kWidth * kLanes;

  // Element (i, k) is at data[i * row_stride + k * depth_stride].
  struct Left {
    const A* data;
    int64_t row_stride, depth_stride;
  };
  // Element (k, j) is at data[j / kPanel * panel_stride + k * depth_stride + j % kPanel].
  // Rows are read in whole vectors, so a read may extend up to one vector past a row's end.
  struct Right {
    const A* data;
    int64_t panel_stride, depth_stride;
  };
  struct Result {
    A* data;
    int64_t stride;
    bool accumulate;
    bool may_spill = false;  // Whether up to a vector past each row's end may be overwritten.
  };
  // Asks for the sum of `count` products. Successive terms' operands are these strides apart.
  struct Terms {
    int64_t count, left_stride, right_stride;
  };

  static void Run(int64_t rows, int64_t columns, int64_t depth, Left left, Right right, Result out,
                  Terms terms = {1, 0, 0}) {
    // Split the depth so that a panel takes at most 16 KiB, half of a 32 KiB L1 cache. It then
    // stays in L1 while all of the left operand's rows are multiplied by it.
    constexpr int64_t kDepth = (16 << 10) / (kPanel * sizeof(A));
    const int64_t step = depth <= kDepth ? depth : CeilDiv(depth, CeilDiv(depth, kDepth));
    for (int64_t k = 0; k < depth; k += step) {
      for (int64_t j = 0; j < columns;) {
        const bool whole = j % kPanel == 0 && columns - j > kPanel - kLanes;
        const A* panel = right.data + j / kPanel * right.panel_stride + j % kPanel;
        for (int64_t i = 0; i < rows; i += kRows) {
          (whole ? Block<kWidth>
                 : Block<1>)(Min(kRows, rows - i), columns - j, Min(step, depth - k),
                             {left.data + i * left.row_stride + k * left.depth_stride,
                              left.row_stride, left.depth_stride},
                             panel + k * right.depth_stride, right.depth_stride,
                             {out.data + i * out.stride + j, out.stride, out.accumulate || k > 0,
                              out.may_spill},
                             terms);
        }
        j += whole ? kPanel : kLanes;
      }
    }
  }

  // Stores the first `count` lanes of `sum` at `to`, or adds them if `accumulate`.
  static JD_INLINE void Deliver(Real sum, A* to, int64_t count, bool accumulate) {
    if (count >= kLanes) return S::Store(to, accumulate ? S::Load(to) + sum : sum);
    A lanes[kLanes];
    S::Store(lanes, sum);
    for (int lane = 0; lane < count; ++lane) to[lane] = (accumulate ? to[lane] : 0) + lanes[lane];
  }

 private:
  template <int kVectors>
  static void Block(int64_t rows, int64_t columns, int64_t depth, const Left& left, const A* right,
                    int64_t right_stride, const Result& out, const Terms& terms) {
    // A block with fewer than kRows rows recomputes its last row, and discards the extra sums.
    const A* row[kRows];
    JD_UNROLL for (int i = 0; i < kRows; ++i) {
      row[i] = left.data + Min(i, rows - 1) * left.row_stride;
    }
    Real sum[kRows][kVectors] = {};
    const int64_t step = left.depth_stride;
    // sum[i, j] = sum over term, k of left[term][i, k] * right[term][k, j]
    for (int64_t term = 0; term < terms.count; ++term) {
      const A* line = right + term * terms.right_stride;
      const int64_t first = term * terms.left_stride;
      _Pragma("GCC unroll 2") for (int64_t k = first; k != first + depth * step;
                                   k += step, line += right_stride) {
        Real b[kVectors];
        JD_UNROLL for (int v = 0; v < kVectors; ++v) b[v] = S::Load(line + v * kLanes);
        JD_UNROLL for (int i = 0; i < kRows; ++i) {
          const Real a = S::Broadcast(row[i][k]);
          JD_UNROLL for (int v = 0; v < kVectors; ++v) sum[i][v] += a * b[v];
        }
      }
    }
    if (out.may_spill) columns = kPanel;
    JD_UNROLL for (int i = 0; i < kRows; ++i) {
      JD_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (i >= rows) continue;
        Deliver(sum[i][v], out.data + i * out.stride + v * kLanes, columns - v * kLanes,
                out.accumulate);
      }
    }
  }
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
