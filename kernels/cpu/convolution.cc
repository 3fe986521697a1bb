// Deformable convolution: samples a tile of pixels at a time, straight into a matrix product.
//
// The backward pass goes in waves of tiles, which bound its memory. First each tile of a wave gets
// its columns and their cotangents. Then each owner of some of the image's gradient, or of a block
// of the kernel's, goes through the wave's tiles in order.
#include <optional>

#include "kernels/cpu/column_worker.h"
#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/filter.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {
namespace {

template <typename A>
class Convolver {
 public:
  Convolver(const Threads& threads, const Convolution& problem, const Hint& hint)
      : threads_(threads),
        problem_(problem),
        hint_(hint),
        tangents_(problem.columns.tangents),
        sizes_(problem.columns.problem),
        folded_(sizes_, sizes_.channels * sizeof(A) < kCacheLine),
        locator_(Locator<A>::For(folded_, problem.columns.map)),
        filter_(problem, threads.count()),
        x_(folded_, sizes_.data, sizes_.data_example, ReadWidth(), /*is_read=*/true),
        x_tangent_(folded_, tangents_.data, sizes_.derivative_example, ReadWidth(),
                   /*is_read=*/true),
        workers_(threads),
        operand_bytes_(sizes_.data.bytes() + sizes_.coordinates.bytes() + sizes_.weights.bytes() +
                       problem.kernel.bytes() + problem.output.bytes()),
        pixel_bytes_((2 * filter_.column_stride() + filter_.feature_stride()) * sizeof(A)) {
    // Large tiles spread the cost of reading the kernel. Tiles decide the order of the kernel's
    // gradient's sums, so they follow from the shapes alone.
    const int64_t limit =
        Max(Min(96, Min(kTileBytes, operand_bytes_) / pixel_bytes_), kFewestPixels);
    tile_pixels_ = RoundUp(CeilDiv(sizes_.queries, CeilDiv(sizes_.queries, limit)), kRows);
    image_tiles_ = CeilDiv(sizes_.queries, tile_pixels_);
  }

  void Forward() {
    const int64_t run = ImagesPerRun(sizes_.batch, x_.bytes());
    CutTiles(run * image_tiles_);
    MapPages(threads_, problem_.output.data, problem_.output.bytes());
    for (int64_t kernel = 0; kernel < problem_.kernels; ++kernel) {
      filter_.Load(threads_, kernel, /*transposed=*/false);
      ForEachRunOfImages(kernel, run, [&](int64_t first, int64_t images) {
        x_.Read(threads_, first, images);
        if (tangents_.data) x_tangent_.Read(threads_, first, images);
        ForEachPiece(images * image_tiles_, [&](int64_t piece, int id) {
          const Patch pixels = PieceOf(first * image_tiles_ + piece / pieces_, piece % pieces_);
          ColumnWorker<A>& worker = WorkerOf(id);
          A* const columns = worker.columns.Reserve(piece_pixels_ * filter_.column_stride());
          A* const features = worker.features.Reserve(piece_pixels_ * filter_.feature_stride());
          worker.Gather(pixels, x_, x_tangent_, columns);
          filter_.Apply(pixels.count(), columns, features);
          WriteRows(problem_.output, OutputAt(pixels), problem_.features, pixels.count(),
                    problem_.features, features, filter_.feature_stride());
        });
      });
    }
  }

  void Backward() {
    const SamplingGradients& results = problem_.columns.gradients;
    const Array kernel_gradient = problem_.kernel_gradient;
    const bool wants_x = bool(results.data);
    const bool wants_dots = results.OfCoefficients();
    const int64_t run = PlanWaves(results.data);
    if (binning_) {
      bins_.emplace(*binning_, run * sizes_.rows * sizes_.heads, sizes_.channels, threads_.count());
    }
    Images<A> x_sums = SumsFor(results.data, bins_.has_value());
    features_.Reserve(wave_tiles_ * FeaturesSize());
    Clear(features_.data(), wave_tiles_ * FeaturesSize());
    if (kernel_gradient) columns_.Reserve(wave_tiles_ * ColumnsSize());
    if (wants_x || wants_dots) cotangents_.Reserve(wave_tiles_ * ColumnsSize());
    const bool sums_kernel_in_place = kernel_gradient.dtype == kDTypeOf<A>;
    Buffer<A> wide_kernel;
    // Examples that share a gradient take turns, and each goes on from the sums of the last.
    const bool takes_turns = bool(sizes_.derivative_example);
    if (takes_turns) std::memset(results.data.data, 0, results.data.bytes());

    for (int64_t kernel = 0; kernel < problem_.kernels; ++kernel) {
      if (cotangents_.data()) filter_.Load(threads_, kernel, /*transposed=*/true);
      if (kernel_gradient) {
        kernel_sums_ = sums_kernel_in_place ? kernel_gradient.As<A>() + kernel * filter_.size()
                                            : wide_kernel.Reserve(filter_.size());
        Clear(kernel_sums_, filter_.size());
      }
      ForEachRunOfImages(kernel, run, [&](int64_t first, int64_t images) {
        if (kernel_gradient || wants_dots) x_.Read(threads_, first, images);
        if (takes_turns) {
          x_sums.Read(threads_, first, images);
        } else if (wants_x) {
          x_sums.Clear(threads_, first, images);
        }
        const int64_t tiles = images * image_tiles_, waves = CeilDiv(tiles, wave_tiles_);
        for (int64_t wave = 0; wave < waves; ++wave) {
          const Span wave_tiles = {first * image_tiles_ + wave * tiles / waves,
                                   first * image_tiles_ + (wave + 1) * tiles / waves};
          FillWave(wave_tiles, wants_dots, results, x_sums);
          DrainWave(wave_tiles, wants_x ? &x_sums : nullptr);
        }
        if (wants_x) x_sums.Write(threads_);
      });
      if (kernel_gradient && !sums_kernel_in_place) {
        WriteRows(kernel_gradient, kernel * filter_.size(), 0, 1, filter_.size(), kernel_sums_, 0);
      }
    }
  }

  PlanDescription Describe() {
    PlanDescription plan = {"convolution"};
    if (problem_.columns.gradients.data) {
      PlanWaves(problem_.columns.gradients.data);
      plan.Add("scatter", binning_ ? "binned" : "owned", {"owned", "binned"});
    }
    plan.Add("tile", tile_pixels_);
    return plan;
  }

 private:
  static constexpr int64_t kRows = Matmul<A>::kRows, kFewestPixels = 2 * kRows;
  static constexpr int64_t kTileBytes = 2 << 20, kCopyBytes = 16 << 20;
  // A wave should stay in the last-level cache between its two halves.
  static constexpr int64_t kWaveBytesPerThread = 4 << 20, kWaveBytes = 64 << 20;

  int64_t ReadWidth() const {
    return IsReadAsFour<A>(sizes_.channels) ? sizes_.channels : PaddedWidth<A>(sizes_.channels);
  }
  Images<A> SumsFor(Array gradient, bool is_binned) const {
    const int64_t width = is_binned ? sizes_.channels : PaddedWidth<A>(sizes_.channels);
    return {folded_, gradient, sizes_.derivative_example, width, /*is_read=*/false};
  }

  // At least one of a kernel's examples, and as many of the `wanted` as leave their copies small.
  int64_t ImagesPerRun(int64_t wanted, int64_t copy_bytes) const {
    const int64_t affordable = Min(kCopyBytes, operand_bytes_) / Max(copy_bytes, 1);
    return Max(Min(Min(wanted, sizes_.batch / problem_.kernels), affordable), 1);
  }

  template <typename F>
  void ForEachRunOfImages(int64_t kernel, int64_t run, F f) const {
    const int64_t examples = sizes_.batch / problem_.kernels;
    for (int64_t first = kernel * examples, end = first + examples; first < end;) {
      const int64_t images = sizes_.derivative_example.Consecutive(
          first, sizes_.data_example.Consecutive(first, Min(run, end - first)));
      f(first, images);
      first += images;
    }
  }

  // Cuts tiles into pieces, until `tiles` of them keep the threads evenly busy.
  void CutTiles(int64_t tiles) {
    const int64_t threads = threads_.count();
    const auto is_even = [&](int64_t tasks) {
      return tasks >= threads && 4 * RoundUp(tasks, threads) <= 5 * tasks;
    };
    pieces_ = 1;
    while (!is_even(tiles * pieces_) && tile_pixels_ / (pieces_ + 1) >= kFewestPixels) ++pieces_;
    piece_pixels_ = CeilDiv(tile_pixels_ / kRows, pieces_) * kRows;
  }

  // Calls f(piece, worker) for the pieces of so many tiles. With few channels, a piece takes about
  // as long as handing it to a thread does, so a task is a run of them.
  template <typename F>
  void ForEachPiece(int64_t tiles, F f) const {
    const int64_t pieces = tiles * pieces_, tasks = Min(pieces, 32 * threads_.count());
    threads_.ForEach(tasks, [&](int64_t task, int id) {
      for (int64_t i = task * pieces / tasks; i < (task + 1) * pieces / tasks; ++i) f(i, id);
    });
  }

  // Returns the images of a run. Scratch is to stay within twice the operands and results.
  int64_t PlanWaves(Array x_gradient) {
    const int64_t threads = threads_.count();
    const int64_t updates = sizes_.heads * sizes_.samples * locator_->corners();  // Of a pixel.
    const int64_t spare = 3 * operand_bytes_ - problem_.kernel.bytes();
    const auto plan = [&](bool is_binned) {
      const int64_t copies = x_.bytes() + (x_gradient ? SumsFor(x_gradient, is_binned).bytes() : 0);
      const int64_t tile_bytes =
          tile_pixels_ * (pixel_bytes_ + is_binned * updates * sizeof(Update<A>));
      const int64_t wanted = threads * Max(kWaveBytesPerThread / tile_bytes, 2);
      const int64_t affordable = Min(kWaveBytes, (spare - copies) * 2 / 3) / tile_bytes;
      wave_tiles_ = Min(wanted, Max(affordable, 2));
      const int64_t run = ImagesPerRun(wave_tiles_ / image_tiles_, copies);
      wave_tiles_ = CeilDiv(run * image_tiles_, CeilDiv(run * image_tiles_, wave_tiles_));
      CutTiles(wave_tiles_);
      return run;
    };
    int64_t run = plan(/*is_binned=*/false);
    if (!x_gradient) return run;
    // The kernel's gradient keeps as many threads busy as the owners do.
    const bool has_enough_owners = 2 * run * LinesOfRow() >= threads;
    const bool has_room = x_.bytes() + SumsFor(x_gradient, false).bytes() <= spare;
    const bool can_bin =
        Max(run * sizes_.rows * sizes_.heads, wave_tiles_ * ColumnsSize()) <= INT32_MAX;
    const std::string_view wanted = hint_.Word("scatter");
    const bool prefers_owners = wanted == "owned" || (wanted != "binned" && has_enough_owners);
    if ((prefers_owners && has_room) || !can_bin) return run;
    run = plan(/*is_binned=*/true);
    binning_ = {wave_tiles_ * pieces_, piece_pixels_ * updates, /*in_ranges=*/false};
    return run;
  }

  void FillWave(Span tiles, bool wants_dots, const SamplingGradients& results,
                const Images<A>& x_sums) {
    ForEachPiece(tiles.end - tiles.begin, [&](int64_t piece, int id) {
      const int64_t tile = tiles.begin + piece / pieces_;
      const Patch pixels = PieceOf(tile, piece % pieces_);
      const int64_t row = piece / pieces_ * tile_pixels_ + pixels.begin - PatchOf(tile).begin;
      const int64_t first = row * filter_.column_stride();
      A* const features = features_.data() + row * filter_.feature_stride();
      A* const columns = columns_.data() ? columns_.data() + first : nullptr;
      A* const cotangents = cotangents_.data() ? cotangents_.data() + first : nullptr;
      ReadRows(problem_.output, OutputAt(pixels), problem_.features, pixels.count(),
               problem_.features, features, filter_.feature_stride());
      if (cotangents) filter_.ApplyTransposed(pixels.count(), features, cotangents);
      ColumnWorker<A>& worker = WorkerOf(id);
      if (columns || wants_dots) {
        worker.Sample(pixels, x_, columns, wants_dots ? cotangents : nullptr, results);
      }
      if (bins_) {
        worker.ListUpdates(pixels, first, x_sums);
        bins_->Sort(piece, worker.list);
      }
    });
  }

  void DrainWave(Span tiles, const Images<A>* x_sums) {
    const int64_t count = tiles.end - tiles.begin, first_image = tiles.begin / image_tiles_;
    const int64_t images = (tiles.end - 1) / image_tiles_ - first_image + 1;
    const int64_t shares = Min(CeilDiv(threads_.count(), images), LinesOfRow());
    const int64_t owners = !x_sums ? 0 : bins_ ? bins_->count() : images * shares;
    const int64_t blocks = columns_.data() ? filter_.gradient_blocks() : 0;
    threads_.ForEach(owners + blocks, [&](int64_t task, int id) {
      if (task < owners && bins_) {
        return bins_->Add(
            task, count * pieces_,
            {{cotangents_.data(), kDTypeOf<A>}, 1, x_sums->data(), 0, x_sums->width()});
      }
      for (int64_t i = 0; i < count; ++i) {
        const Patch pixels = PatchOf(tiles.begin + i);
        if (task >= owners) {
          filter_.AddGradient(task - owners, pixels.count(), columns_.data() + i * ColumnsSize(),
                              features_.data() + i * FeaturesSize(), kernel_sums_);
        } else if (pixels.batch == first_image + task / shares) {
          const auto edge = [&](int64_t share) {
            return Min(share * LinesOfRow() / shares * kLine, RowWidth());
          };
          WorkerOf(id).Scatter(pixels, cotangents_.data() + i * ColumnsSize(), *x_sums,
                               edge(task % shares), edge(task % shares + 1));
        }
      }
    });
  }

  // An owner takes whole cache lines of each row of one image's sums.
  static constexpr int64_t kLine = kCacheLine / sizeof(A);
  int64_t RowWidth() const { return folded_.heads * PaddedWidth<A>(sizes_.channels); }
  int64_t LinesOfRow() const { return CeilDiv(RowWidth(), kLine); }

  void Clear(A* data, int64_t size) const {
    threads_.ForEachBlock(size, 1 << 15, [&](int64_t first, int64_t count) {
      std::fill_n(data + first, count, A{});
    });
  }

  Patch PatchOf(int64_t tile) const {
    const int64_t begin = tile % image_tiles_ * tile_pixels_;
    return {tile / image_tiles_, begin, Min(begin + tile_pixels_, sizes_.queries)};
  }
  // It may be empty, in an image's last tile.
  Patch PieceOf(int64_t tile, int64_t piece) const {
    const Patch whole = PatchOf(tile);
    const auto edge = [&](int64_t i) {
      return Min(whole.begin + i * (tile_pixels_ / kRows) / pieces_ * kRows, whole.end);
    };
    return {whole.batch, edge(piece), edge(piece + 1)};
  }
  int64_t OutputAt(const Patch& pixels) const {
    return (pixels.batch * sizes_.queries + pixels.begin) * problem_.features;
  }
  int64_t ColumnsSize() const { return tile_pixels_ * filter_.column_stride(); }
  int64_t FeaturesSize() const { return tile_pixels_ * filter_.feature_stride(); }
  ColumnWorker<A>& WorkerOf(int id) {
    return workers_.Get(id, folded_, *locator_, tangents_, filter_.column_stride(),
                        binning_ ? binning_->capacity : 0);
  }

  const Threads& threads_;
  const Convolution& problem_;
  const Hint& hint_;
  const SamplingTangents tangents_;
  const Sampling& sizes_;
  const Folded folded_;
  const std::unique_ptr<const Locator<A>> locator_;
  Filter<A> filter_;
  Images<A> x_, x_tangent_;
  PerWorker<ColumnWorker<A>> workers_;
  const int64_t operand_bytes_, pixel_bytes_;
  int64_t tile_pixels_, image_tiles_, pieces_ = 1, piece_pixels_ = 0;

  // The backward pass's.
  int64_t wave_tiles_ = 0;
  Buffer<A> features_, columns_, cotangents_;
  A* kernel_sums_ = nullptr;
  std::optional<Binning> binning_;
  std::optional<Bins<A>> bins_;
};

Threads ThreadsFor(const Threads& pool, const Convolution& problem, const Hint& hint) {
  const Sampling& sizes = problem.columns.problem;
  const double of_sample = sizes.channels * (problem.features / problem.feature_groups / 4.0) +
                           CornersOf(problem.columns.map) * (sizes.channels + 16);
  return pool.For(double(sizes.coordinates.size) / sizes.rank * of_sample, hint);
}

}  // namespace

void Convolve(const Threads& pool, const Convolution& problem, const Hint& hint) {
  const Threads threads = ThreadsFor(pool, problem, hint);
  VisitWide(problem.columns.problem.data, [&](auto zero) {
    Convolver<decltype(zero)> convolver(threads, problem, hint);
    problem.columns.direction == Direction::kBackward ? convolver.Backward() : convolver.Forward();
  });
}

PlanDescription DescribeConvolution(const Threads& pool, const Convolution& problem,
                                    const Hint& hint) {
  const Threads threads = ThreadsFor(pool, problem, hint);
  PlanDescription plan;
  VisitWide(problem.columns.problem.data, [&](auto zero) {
    plan = Convolver<decltype(zero)>(threads, problem, hint).Describe();
  });
  pool.Describe(threads, plan);
  return plan;
}

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
