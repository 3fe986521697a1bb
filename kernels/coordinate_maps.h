// Coordinate maps: where on which image each op's coordinates point.
//
// Along each axis a sample lies at `Origin` of its query, in whole pixels, plus `Position` of its
// coordinate. Keeping the two apart keeps the fraction exact on a wide image. `Scale` is the
// position's derivative, and `StoredAxis` says which of a sample's coordinates belongs to an axis.
#pragma once

#include "kernels/interpolants.h"
#include "kernels/paddings.h"

namespace jaxdeform {

// The base map, with coordinates in pixels and in axis order. Derived maps redefine what differs.
struct CoordinateMap {
  int rank = 1;

  template <int kRank>
  static JD_INLINE constexpr int StoredAxis(int axis) {
    return axis;
  }
  template <int kRank>
  JD_INLINE Point<uint32_t, kRank> Origin(int64_t /*batch*/, int64_t /*query*/) const {
    return {};
  }
  template <typename M, typename Real, typename Site>
  JD_INLINE Real Position(Real coordinate, const Site&, int /*axis*/) const {
    return coordinate;
  }
  template <typename M, typename Site>
  JD_INLINE typename M::Real Scale(const Site&, int /*axis*/) const {
    return Splat<M>(1);
  }
};

// All rows of the data, as one image.
struct Image : CoordinateMap {
  Point<uint32_t> size;

  template <int kRank>
  JD_INLINE Site<uint32_t, kRank> SiteOf(int64_t /*batch*/, int64_t /*sample*/) const {
    Site<uint32_t, kRank> site;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) site.size[axis] = size[axis];
    return site;
  }
};

// `sample`, and the ops that are built on its sampler.
struct Pixels : Image {
  Method method;
  Point<Padding> padding;
};

// QuadTree attention: an integer coordinate is the row.
struct Indices : Image {};

// Deformable convolution and aggregation: offsets from the taps of each output pixel's window.
//
//   origin   = pixel * stride - padding + center
//   position = scale * (tap * dilation - center + offset)
struct Window : Image {
  Point<Divisor> window, output;
  Point<uint32_t> stride, dilation, padding, center;
  double scale;
  const int32_t* first_query;  // [B], if the queries are a chunk of the output; else null.

  template <int kRank>
  JD_INLINE Site<uint32_t, kRank> SiteOf(int64_t batch, int64_t sample) const {
    Site<uint32_t, kRank> site = Image::SiteOf<kRank>(batch, sample);
    const auto tap = Unravel<kRank>(uint32_t(sample), window);
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      site.tap[axis] = tap[axis] * dilation[axis] - center[axis];
    }
    return site;
  }
  template <int kRank>
  JD_INLINE Point<uint32_t, kRank> Origin(int64_t batch, int64_t query) const {
    auto pixel = Unravel<kRank>(uint32_t(query + (first_query ? first_query[batch] : 0)), output);
    output[0].Divide(pixel[0]);  // After the last pixel, the queries start over from the first.
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) {
      pixel[axis] = pixel[axis] * stride[axis] - padding[axis] + center[axis];
    }
    return pixel;
  }
  template <typename M, typename Real, typename Site>
  JD_INLINE Real Position(Real offset, const Site& site, int axis) const {
    return Splat<M>(scale) * (M::ToReal(site.tap[axis]) + offset);
  }
  template <typename M, typename Site>
  JD_INLINE typename M::Real Scale(const Site&, int) const {
    return Splat<M>(scale);
  }
};

// A feature pyramid. Coordinates are stored as (x, y, z), the reverse of axis order.
struct Levels : CoordinateMap {
  static constexpr int kMaxStatic = 16, kListedSamples = 64;
  enum Rule { kInterpolated, kDiscrete, kRounded, kIntegers };
  struct Level {
    Point<uint32_t> size;
    uint32_t start, end_sample;
  };

  Rule rule;
  int64_t samples, rows;
  const int32_t* table;      // [B, N, rank + 1]: the sizes and the start of each sample's level.
  Level levels[kMaxStatic];  // With a table, only their `end_sample` is set.
  uint8_t level_of[kListedSamples];  // Each sample's level, if samples <= kListedSamples.
  int count;                         // The entries in `levels`. With a table, it may be 0.
  // [B]: the pixel that query 0 stands for, in a shard of an encoder's queries. Otherwise null. It
  // affects only the order in which the queries are processed.
  const int32_t* first_query;

  JD_INLINE uint32_t FirstSample(int level) const {
    return level == 0 ? 0 : levels[level - 1].end_sample;
  }
  JD_INLINE int LevelOf(int64_t sample) const {
    if (uint32_t(samples) <= kListedSamples) return level_of[sample];
    int level = 0;
    JD_NO_UNROLL while (uint32_t(sample) >= levels[level].end_sample)++ level;
    return level;
  }

  template <int kRank>
  static JD_INLINE constexpr int StoredAxis(int axis) {
    return kRank - 1 - axis;
  }

  // Whether a row of the table describes a level inside the data.
  JD_INLINE bool Fits(const int32_t* level, int axes) const {
    // The comparisons are unsigned, so a negative start or side fails them. So does an empty level,
    // for which `pixels - 1` wraps around.
    const uint32_t start = level[axes], room = uint32_t(rows) - start;
    bool fits = start <= uint32_t(rows);
    uint64_t pixels = 1;
    for (int axis = 0; axis < axes; ++axis) {
      pixels = WideProduct(uint32_t(pixels), level[axis]);
      fits &= pixels - 1 < room;
    }
    return fits;
  }

  template <int kRank>
  JD_INLINE Site<uint32_t, kRank> StaticSite(int level) const {
    Site<uint32_t, kRank> site;
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) site.size[axis] = levels[level].size[axis];
    site.start = levels[level].start;
    return site;
  }

  template <int kRank>
  JD_INLINE Site<uint32_t, kRank> SiteOf(int64_t batch, int64_t sample) const {
    if (!table) return StaticSite<kRank>(LevelOf(sample));
    Site<uint32_t, kRank> site;
    const int32_t* level = table + (batch * samples + uint32_t(sample)) * (kRank + 1);
    if (!Fits(level, kRank)) return site;  // The handler cannot check a traced table.
    JD_UNROLL for (int axis = 0; axis < kRank; ++axis) site.size[axis] = level[axis];
    site.start = level[kRank];
    return site;
  }
};

// Deformable attention: 0 and 1 are a level's outer edges.
struct NormalizedLevels : Levels {
  template <typename M, typename Real, typename Site>
  JD_INLINE Real Position(Real location, const Site& site, int axis) const {
    return location * Scale<M>(site, axis) - Splat<M>(0.5);
  }
  template <typename M, typename Site>
  JD_INLINE typename M::Real Scale(const Site& site, int axis) const {
    return M::ToReal(site.size[axis]);
  }
};

// Float coordinates that pick one pixel. Geometric attention's are in pixels already. The
// "discrete" method of deformable attention reads pixel trunc(location * size + 0.5).
struct RoundedLevels : Levels {
  template <typename M, typename Real, typename Site>
  JD_INLINE Real Position(Real location, const Site& site, int axis) const {
    if (rule == kRounded) return location;
    const Real size = M::ToReal(site.size[axis]);
    // The clamp also keeps the product and the sum from fusing, which would move the ties.
    const Real pixel = M::Floor(Clamp(location * size, Real{}, size) + Splat<M>(0.5));
    return location == location ? pixel : location;
  }
};

}  // namespace jaxdeform
