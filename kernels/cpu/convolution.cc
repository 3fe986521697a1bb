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

// The image or its tangent, as the gather reads it.
template <typename A>
Images<A> ImagesOf(const Folded& problem, Array array, const Broadcast& example) {
  const int64_t channels = problem.channels;
  const int64_t width = IsReadAsFour<A>(channels) ? channels : PaddedWidth<A>(channels);
  return {problem, array, example, width, /*is_read=*/true};
}

// The sums of the image's gradient.
template <typename A>
Images<A> SumsOf(const Folded& problem, Array gradient, bool is_binned) {
  const int64_t width = is_binned ? problem.channels : PaddedWidth<A>(problem.channels);
  return {problem, gradient, problem.derivative_example, width, /*is_read=*/false};
}

template <typename A>
ColumnFormat FormatOf(const Convolution& problem, const Folded& folded) {
  const Filter<A> filter(problem, /*threads=*/1);
  const Array gradient = problem.columns.gradients.data;
  return {Matmul<A>::kRows,
          filter.column_stride(),
          filter.feature_stride(),
          CeilDiv(folded.heads * PaddedWidth<A>(folded.channels) * sizeof(A), kCacheLine),
          ImagesOf<A>(folded, folded.data, folded.data_example).bytes(),
          SumsOf<A>(folded, gradient, /*is_binned=*/false).bytes(),
          SumsOf<A>(folded, gradient, /*is_binned=*/true).bytes()};
}

template <typename A>
class Convolver {
 public:
  Convolver(const Threads& threads, const Convolution& problem, const ConvolutionPlan& plan)
      : threads_(threads),
        problem_(problem),
        plan_(plan),
        tangents_(problem.columns.tangents),
        sizes_(problem.columns.problem),
        folded_(sizes_, plan.folds),
        locator_(Locator<A>::For(folded_, problem.columns.map)),
        filter_(problem, threads.count()),
        x_(ImagesOf<A>(folded_, sizes_.data, sizes_.data_example)),
        x_tangent_(ImagesOf<A>(folded_, tangents_.data, sizes_.derivative_example)),
        workers_(threads) {}

  void Forward() {
    MapPages(threads_, problem_.output.data, problem_.output.bytes());
    for (int64_t kernel = 0; kernel < problem_.kernels; ++kernel) {
      filter_.Load(threads_.Only(plan_.filter_threads), kernel, /*transposed=*/false);
      ForEachRunOfImages(kernel, [&](int64_t first, int64_t images) {
        x_.Read(threads_, first, images);
        if (tangents_.data) x_tangent_.Read(threads_, first, images);
        ForEachPiece(images * plan_.image_tiles, [&](int64_t piece, int id) {
          const Patch pixels =
              PieceOf(first * plan_.image_tiles + piece / plan_.pieces, piece % plan_.pieces);
          ColumnWorker<A>& worker = WorkerOf(id);
          A* const columns = worker.columns.Reserve(plan_.piece_pixels * filter_.column_stride());
          A* const features =
              worker.features.Reserve(plan_.piece_pixels * filter_.feature_stride());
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
    if (plan_.is_binned) {
      const int64_t rows = plan_.run_images * sizes_.rows * sizes_.heads;
      bins_.emplace(plan_.binning, rows, sizes_.channels, threads_.count());
    }
    Images<A> x_sums = SumsOf<A>(folded_, results.data, bins_.has_value());
    features_.Reserve(plan_.wave_tiles * FeaturesSize());
    Clear(features_.data(), plan_.wave_tiles * FeaturesSize());
    if (kernel_gradient) columns_.Reserve(plan_.wave_tiles * ColumnsSize());
    if (wants_x || wants_dots) cotangents_.Reserve(plan_.wave_tiles * ColumnsSize());
    const bool sums_kernel_in_place = kernel_gradient.dtype == kDTypeOf<A>;
    Buffer<A> wide_kernel;
    // Examples that share a gradient take turns, and each goes on from the sums of the last.
    const bool takes_turns = bool(sizes_.derivative_example);
    if (takes_turns) std::memset(results.data.data, 0, results.data.bytes());

    for (int64_t kernel = 0; kernel < problem_.kernels; ++kernel) {
      if (cotangents_.data())
        filter_.Load(threads_.Only(plan_.filter_threads), kernel, /*transposed=*/true);
      if (kernel_gradient) {
        kernel_sums_ = sums_kernel_in_place ? kernel_gradient.As<A>() + kernel * filter_.size()
                                            : wide_kernel.Reserve(filter_.size());
        Clear(kernel_sums_, filter_.size());
      }
      ForEachRunOfImages(kernel, [&](int64_t first, int64_t images) {
        if (kernel_gradient || wants_dots) x_.Read(threads_, first, images);
        if (takes_turns) {
          x_sums.Read(threads_, first, images);
        } else if (wants_x) {
          x_sums.Clear(threads_, first, images);
        }
        const int64_t tiles = images * plan_.image_tiles, waves = CeilDiv(tiles, plan_.wave_tiles);
        for (int64_t wave = 0; wave < waves; ++wave) {
          const Span wave_tiles = {first * plan_.image_tiles + wave * tiles / waves,
                                   first * plan_.image_tiles + (wave + 1) * tiles / waves};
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

 private:
  static constexpr int64_t kRows = Matmul<A>::kRows;

  template <typename F>
  void ForEachRunOfImages(int64_t kernel, F f) const {
    const int64_t examples = sizes_.batch / problem_.kernels;
    for (int64_t first = kernel * examples, end = first + examples; first < end;) {
      const int64_t images = sizes_.derivative_example.Consecutive(
          first, sizes_.data_example.Consecutive(first, Min(plan_.run_images, end - first)));
      f(first, images);
      first += images;
    }
  }

  // Calls f(piece, worker) for each piece of `tiles` tiles. With few channels, a piece takes about
  // as long as handing it to a thread does, so a task is a run of them.
  template <typename F>
  void ForEachPiece(int64_t tiles, F f) const {
    const int64_t pieces = tiles * plan_.pieces, tasks = Min(pieces, 32 * threads_.count());
    threads_.ForEach(tasks, [&](int64_t task, int id) {
      for (int64_t i = task * pieces / tasks; i < (task + 1) * pieces / tasks; ++i) f(i, id);
    });
  }

  void FillWave(Span tiles, bool wants_dots, const SamplingGradients& results,
                const Images<A>& x_sums) {
    ForEachPiece(tiles.end - tiles.begin, [&](int64_t piece, int id) {
      const int64_t tile = tiles.begin + piece / plan_.pieces;
      const Patch pixels = PieceOf(tile, piece % plan_.pieces);
      const int64_t row =
          piece / plan_.pieces * plan_.tile_pixels + pixels.begin - PatchOf(tile).begin;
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
    const int64_t count = tiles.end - tiles.begin, first_image = tiles.begin / plan_.image_tiles;
    const int64_t images = (tiles.end - 1) / plan_.image_tiles - first_image + 1;
    const int64_t shares = Min(CeilDiv(threads_.count(), images), plan_.format.row_lines);
    const int64_t owners = !x_sums ? 0 : bins_ ? bins_->count() : images * shares;
    const int64_t blocks = columns_.data() ? filter_.gradient_blocks() : 0;
    threads_.ForEach(owners + blocks, [&](int64_t task, int id) {
      if (task < owners && bins_) {
        return bins_->Add(
            task, count * plan_.pieces,
            {{cotangents_.data(), kDTypeOf<A>}, 1, x_sums->data(), 0, x_sums->width()});
      }
      for (int64_t i = 0; i < count; ++i) {
        const Patch pixels = PatchOf(tiles.begin + i);
        if (task >= owners) {
          filter_.AddGradient(task - owners, pixels.count(), columns_.data() + i * ColumnsSize(),
                              features_.data() + i * FeaturesSize(), kernel_sums_);
        } else if (pixels.batch == first_image + task / shares) {
          const auto edge = [&](int64_t share) {
            return Min(share * plan_.format.row_lines / shares * kLine, RowWidth());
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

  void Clear(A* data, int64_t size) const {
    threads_.ForEachBlock(size, 1 << 15, [&](int64_t first, int64_t count) {
      std::fill_n(data + first, count, A{});
    });
  }

  Patch PatchOf(int64_t tile) const {
    const int64_t begin = tile % plan_.image_tiles * plan_.tile_pixels;
    return {tile / plan_.image_tiles, begin, Min(begin + plan_.tile_pixels, sizes_.queries)};
  }
  // It may be empty, in an image's last tile.
  Patch PieceOf(int64_t tile, int64_t piece) const {
    const Patch whole = PatchOf(tile);
    const auto edge = [&](int64_t i) {
      return Min(whole.begin + i * (plan_.tile_pixels / kRows) / plan_.pieces * kRows, whole.end);
    };
    return {whole.batch, edge(piece), edge(piece + 1)};
  }
  int64_t OutputAt(const Patch& pixels) const {
    return (pixels.batch * sizes_.queries + pixels.begin) * problem_.features;
  }
  int64_t ColumnsSize() const { return plan_.tile_pixels * filter_.column_stride(); }
  int64_t FeaturesSize() const { return plan_.tile_pixels * filter_.feature_stride(); }
  ColumnWorker<A>& WorkerOf(int id) {
    return workers_.Get(id, folded_, *locator_, tangents_, filter_.column_stride(),
                        plan_.binning.capacity);
  }

  const Threads& threads_;
  const Convolution& problem_;
  const ConvolutionPlan plan_;
  const SamplingTangents tangents_;
  const Sampling& sizes_;
  const Folded folded_;
  const std::unique_ptr<const Locator<A>> locator_;
  Filter<A> filter_;
  Images<A> x_, x_tangent_;
  PerWorker<ColumnWorker<A>> workers_;

  // For the backward pass.
  Buffer<A> features_, columns_, cotangents_;
  A* kernel_sums_ = nullptr;
  std::optional<Bins<A>> bins_;
};

}  // namespace

void Convolve(const Threads& threads, const Convolution& problem, const ConvolutionPlan& plan) {
  VisitWide(problem.columns.problem.data, [&](auto zero) {
    Convolver<decltype(zero)> convolver(threads, problem, plan);
    problem.columns.direction == Direction::kBackward ? convolver.Backward() : convolver.Forward();
  });
}

ColumnFormat ColumnFormatOf(const Convolution& problem, const Folded& folded) {
  const bool is_double = folded.data.dtype == DType::kFloat64;
  return is_double ? FormatOf<double>(problem, folded) : FormatOf<float>(problem, folded);
}

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
