// The CPU matrix product: chooses a path, and shares out the blocks of C. Each task converts what
// it needs of A and B as it goes, so threads never wait for each other and scratch stays bounded.
// The order of every sum depends on the shapes alone, and never on the number of threads.
#include "cpu/gemm_block.h"
#include "cpu/gemm_pairs.h"
#include "cpu/runtime.h"

namespace mxops {
namespace {

enum class Path { kPacked, kAlongK, kAlongN, kAlongNSpread };

// See `slice_count`.
constexpr int kMostSlicedRows = kVectorRegisters == 32 ? 8 : 4;
constexpr int kMostSlices = 8, kLeastSliceDepth = 384;
constexpr int kLeastSlicedColumns = 256, kMostSlicedColumns = 8192;

struct Scratch {
  static constexpr int kBlock = kPackedRows * (kPackedColumns + kPadding);
  static_assert(kAlongKRows * (kStreamColumns + kPadding) <= kBlock);
  static_assert(kMostSlicedRows * (kMostSlicedColumns + kPadding) <= kBlock);
  float a[kBufferFloats];
  float b[kBufferFloats];
  float c[kBlock];
  double total[kBlock];
  float slices[kMostSlices * kMostSlicedRows *
               kMostSlicedColumns];  // the calling thread's serves all
};
static_assert(sizeof(Scratch) <= kScratchBytes);

Scratch& scratch() { return *reinterpret_cast<Scratch*>(thread_scratch()); }

Path choose_path(const Gemm& gemm) {
  // Each dot product ends in a sum over lanes, which a short one does not repay.
  const bool is_deep = gemm.k >= gemm.m * kFloatLanes;
  if (gemm.b.row_stride == 1 && gemm.m <= kAlongKRows && is_deep) return Path::kAlongK;
  const bool is_wide = gemm.n >= kSweepColumns;
  if (gemm.b.column_stride == 1 && gemm.m <= kAlongNRows && is_wide) return Path::kAlongN;
  return Path::kPacked;
}

RowOrder row_order(Path path) {
  return path == Path::kAlongNSpread ? RowOrder::kSpread : RowOrder::kAdjacent;
}

int64_t longest_span(Path path, int64_t m) {
  if (path == Path::kPacked) return kPackedSpan;
  return path == Path::kAlongK ? along_k_span(m) : along_n_span(row_order(path));
}

// Spread rows are only long streams if a block takes them whole.
int64_t most_columns(Path path) {
  if (path == Path::kPacked) return kPackedColumns;
  return path == Path::kAlongNSpread ? kMostSlicedColumns : kStreamColumns;
}

void multiply_span(Path path, const Block& block) {
  if (path == Path::kPacked) return multiply_packed(block);
  if (path == Path::kAlongK) return stream_along_k(block);
  stream_along_n(block, row_order(path));
}

// Each span of k is summed in float32, and the spans are added in float64.
void add_spans(Path path, const Block& block) {
  constexpr int64_t unit = 64;
  const int64_t step = even_piece(block.k, longest_span(path, block.m) / unit * unit, unit);
  const int64_t size = block.m * block.c_pitch;
  double* const total = scratch().total;
  std::fill_n(total, size, 0.);
  for (int64_t k = 0; k < block.k; k += step) {
    Block span = block;
    span.a = block.a.at(0, k);
    span.b = block.b.at(k, 0);
    span.k = std::min(step, block.k - k);
    multiply_span(path, span);
    for (int64_t i = 0; i < size; ++i) total[i] += block.c[i];
  }
  std::copy_n(total, size, block.c);
}

void multiply(Path path, const Block& block, const Destination& destination) {
  if (block.k == 0) {
    std::fill_n(block.c, block.m * block.c_pitch, 0.f);
  } else if (block.k > longest_span(path, block.m)) {
    add_spans(path, block);
  } else if (path == Path::kPacked) {
    return multiply_packed(block, &destination);
  } else {
    multiply_span(path, block);
  }
  destination.write(0, block.m, block.n, block.c, block.c_pitch);
}

void add_term(const Strided& term, int64_t rows, int64_t n, float* c, int64_t c_pitch) {
  alignas(kCacheLine) float line[kStreamColumns];
  for (int64_t i = 0; i < rows; ++i, c += c_pitch) {
    if (i == 0 || term.line_stride != 0) stage_in(term.at(i, 0), 1, n, line, 0);
    for (int64_t j = 0; j < n; ++j) c[j] += line[j];
  }
}

struct Grid {
  int64_t rows, columns;  // of one block
  int64_t row_blocks, column_blocks;
};

Grid choose_grid(const Gemm& gemm, Path path, int threads) {
  const bool is_packed = path == Path::kPacked;
  const int64_t column_unit = is_packed || path == Path::kAlongK ? kTileColumns : kSweepColumns;
  int64_t down = ceil_div<int64_t>(gemm.m, kPackedRows);
  int64_t over = ceil_div<int64_t>(gemm.n, most_columns(path));
  // Cut the longer side until the threads get nearly equal shares.
  for (int64_t tasks;
       tasks = gemm.batch * down * over, round_up<int64_t>(tasks, threads) * 16 > tasks * 17;) {
    const bool cuts_rows = is_packed && gemm.m / down > gemm.n / over;
    if (cuts_rows ? gemm.m / down < 2 * kTileRows : gemm.n / over < 2 * kTileColumns) break;
    ++(cuts_rows ? down : over);
  }
  const int64_t rows = round_up<int64_t>(ceil_div(gemm.m, down), kTileRows);
  const int64_t columns = round_up(ceil_div(gemm.n, over), column_unit);
  return {rows, columns, ceil_div(gemm.m, rows), ceil_div(gemm.n, columns)};
}

void run_blocks(const Gemm& gemm, Path path) {
  const bool worth_threads = double(gemm.batch) * (gemm.m + 2) * gemm.n * (gemm.k + 8) >= 1 << 17;
  const Grid grid = choose_grid(gemm, path, worth_threads ? thread_count() : 1);
  const int64_t blocks = grid.row_blocks * grid.column_blocks;
  const bool in_pairs = gemm.may_pair && gemm.a.dtype == DType::kBFloat16 &&
                        gemm.b.dtype == DType::kBFloat16 && can_multiply_pairs();

  parallel_for(gemm.batch * blocks, worth_threads, [&](int64_t begin, int64_t end) {
    Scratch& own = scratch();
    for (int64_t task = begin; task < end; ++task) {
      const int64_t item = task / blocks, i = task % blocks / grid.column_blocks * grid.rows,
                    j = task % grid.column_blocks * grid.columns;
      const auto of = [&](const MatrixBatch& all) {
        return Strided{static_cast<char*>(all.data) + item * all.batch_stride * size_of(all.dtype),
                       all.dtype, all.row_stride, all.column_stride};
      };
      const int64_t n = std::min(grid.columns, gemm.n - j);
      const Block block{.a = of(gemm.a).at(i, 0),
                        .b = of(gemm.b).at(0, j),
                        .m = std::min(grid.rows, gemm.m - i),
                        .n = n,
                        .k = gemm.k,
                        .in_pairs = in_pairs,
                        .c = own.c,
                        .c_pitch = round_up<int64_t>(n, 2 * kPadding) + kPadding,
                        .a_buffer = own.a,
                        .b_buffer = own.b};
      const Destination destination{.out = of(gemm.out).at(i, j),
                                    .bias = gemm.bias.data ? of(gemm.bias).at(i, j) : Strided{},
                                    .accumulates = gemm.accumulates};
      multiply(path, block, destination);
    }
  });
}

// Threads that share out the columns of a B contiguous along n get only short runs of memory. With
// so few rows of A that memory is the limit, they take slices of k instead (split-k).
int slice_count(const Gemm& gemm) {
  if (gemm.batch > 1 || gemm.m > kMostSlicedRows) return 1;
  if (gemm.n < kLeastSlicedColumns || gemm.n > kMostSlicedColumns) return 1;
  int slices = kMostSlices;
  while (slices > 1 && (gemm.k % slices != 0 || gemm.k / slices < kLeastSliceDepth)) slices /= 2;
  return slices;
}

// The slices are a batch of products. A second product, by a row of ones, adds them up.
void run_in_slices(const Gemm& gemm, int slices) {
  const int64_t depth = gemm.k / slices, slice_size = gemm.m * gemm.n;
  float* const partial_sums = scratch().slices;
  Gemm parts{.batch = slices, .m = gemm.m, .n = gemm.n, .k = depth, .a = gemm.a, .b = gemm.b};
  parts.a.batch_stride = depth * gemm.a.column_stride;
  parts.b.batch_stride = depth * gemm.b.row_stride;
  parts.out = {partial_sums, DType::kFloat, slice_size, gemm.n, 1};
  run_blocks(parts, Path::kAlongNSpread);

  const auto rows_as_batch = [](const MatrixBatch& matrix) {
    return MatrixBatch{matrix.data, matrix.dtype, matrix.row_stride, 0, matrix.column_stride};
  };
  float one = 1;
  const Gemm sum{.batch = gemm.m,
                 .m = 1,
                 .n = gemm.n,
                 .k = slices,
                 .a = {&one, DType::kFloat, 0, 0, 0},
                 .b = {partial_sums, DType::kFloat, gemm.n, slice_size, 1},
                 .out = rows_as_batch(gemm.out),
                 .bias = rows_as_batch(gemm.bias),
                 .accumulates = gemm.accumulates};
  run_blocks(sum, Path::kAlongN);
}

}  // namespace

void Destination::write(int64_t first, int64_t rows, int64_t n, float* c, int64_t c_pitch) const {
  if (bias.data) add_term(bias.at(first, 0), rows, n, c, c_pitch);
  if (accumulates) add_term(out.at(first, 0), rows, n, c, c_pitch);
  stage_out(out.at(first, 0), rows, n, c, c_pitch);
}

const bool kGemmIsBlas = false;

void run_gemm(const Gemm& given) {
  // The kernels want the narrow side to be A's rows.
  const Gemm flipped = given.transposed();
  const bool flips =
      given.n < given.m && (given.n < kFloatLanes || choose_path(flipped) != Path::kPacked);
  const Gemm& gemm = flips ? flipped : given;
  const Path path = choose_path(gemm);
  const int slices = path == Path::kAlongN ? slice_count(gemm) : 1;
  if (slices > 1) return run_in_slices(gemm, slices);
  run_blocks(gemm, path);
}

}  // namespace mxops
