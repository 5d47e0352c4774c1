// Products of many rows with F16 and BF16 matrices, in 16-bit integers, of which x86 multiplies two for each float.
//
// Both sides are cut into runs of 256 columns, and each run is scaled to a Euclidean length just under the root of
// 2^31. No dot product of two can then overflow, so it is exact. The rounding is about as fine as that of F16.
#pragma once

#include "../threads.h"
#include "../vectors.h"
// After the level's own header, which sets the lanes.
#include "../simd/word_dot.h"

namespace jinfer {
namespace {

constexpr int kRun = 256;
constexpr int kF16 = 1;
constexpr int kBf16 = 30;
constexpr int kWordPanels = 2;
constexpr int kWordRows = kWordPanels * kLanes;
constexpr int kWordTokens = kAccumulators / kWordPanels;

// One run of a tile of tokens, and of a task's rows of the matrix.
struct alignas(64) InputRun {
  int16_t words[kWordTokens][kRun];
  float scales[kWordTokens];
};
struct MatrixRun {
  I32 pairs[kRun / 2][kWordPanels];
  F32 scales[kWordPanels];
};

// Rounds the `count` numbers that `read(first, count)` gives, pads them to a run, and returns their scale.
template <class Read>
INLINE float round_to_words(int count, const Read& read, int16_t* words) {
  F32 values[kRun / kLanes];
  F32 squares = {};
  F32 largest = {};
  UNROLL for (int i = 0; i < kRun; i += kLanes) {
    const F32 value = values[i / kLanes] = i < count ? read(i, count - i) : F32{};
    const F32 square = value * value;
    squares += square;
    largest = max(largest, square);
  }
  const float by_peak = max_lanes<float>(largest) * (1 / 32760.0f / 32760.0f);
  const float scale = __builtin_sqrtf(max(by_peak, sum_lanes<float>(squares) * (1 / 46300.0f / 46300.0f)));  // or NaN
  const float inverse = scale > 1e-18f ? 1 / scale : 0;
  UNROLL for (int i = 0; i < kRun; i += kLanes) {
    store(words + i, __builtin_convertvector(round_to_int(values[i / kLanes] * inverse), Halves));
  }
  return scale;
}

inline void round_token(const float* x, int columns, InputRun* runs, int place) {
  for (; columns > 0; x += kRun, columns -= kRun, ++runs) {
    const auto read = [&](int i, int count) LAMBDA { return load_some<F32>(x + i, count); };
    runs->scales[place] = round_to_words(columns, read, runs->words[place]);
  }
}

// Rows past the matrix's end repeat its last.
inline void round_rows(const Matrix& matrix, int first_row, MatrixRun* runs) {
  for (int first = 0; first < matrix.columns; first += kRun, ++runs) {
    for (int r = 0; r < kWordRows; ++r) {
      const size_t row = min(first_row + r, matrix.rows - 1);
      const uint16_t* stored = reinterpret_cast<const uint16_t*>(matrix.data) + row * matrix.columns + first;
      const auto read = [&](int i, int count) LAMBDA {
        prefetch(stored + kRun + i);
        const Halves halves = load_some<Halves>(stored + i, count);
        return matrix.format == kF16 ? load_halves(&halves) : F32(__builtin_convertvector(halves, U32) << 16);
      };
      int16_t words[kRun];
      reinterpret_cast<float*>(runs->scales)[r] = round_to_words(matrix.columns - first, read, words);
      for (int i = 0; i < kRun / 2; ++i) memcpy(reinterpret_cast<int32_t*>(runs->pairs[i]) + r, words + 2 * i, 4);
    }
  }
}

#define EACH UNROLL for (int t = 0; t < kWordTokens; ++t) UNROLL for (int p = 0; p < kWordPanels; ++p)

__attribute__((noinline)) void add_run(const MatrixRun& rows, const InputRun& tokens, int pairs,
                                       F32 (&totals)[kWordTokens][kWordPanels]) {
  I32 sums[kWordTokens][kWordPanels] = {};
  const char* ahead = reinterpret_cast<const char*>(&tokens + 1);
  int i = 0;
  do {
    __builtin_prefetch(ahead + i * kWordTokens * 4);
    EACH sums[t][p] = add_word_pairs(sums[t][p], rows.pairs[i][p], splat(load<int32_t>(tokens.words[t] + 2 * i)));
  } while (++i < pairs);
  EACH totals[t][p] = fma(to_float(sums[t][p]), rows.scales[p] * tokens.scales[t], totals[t][p]);
}

#undef EACH

inline void multiply_words(const LinearJob& job, const Projection& projection, int row, const InputRun* tokens,
                           MatrixRun* rows) {
  const int outputs = projection.matrix.rows;
  const int columns = projection.matrix.columns;
  round_rows(projection.matrix, row, rows);
  for (int first = 0; first < job.tokens; first += kWordTokens) {
    const auto each_result = [&](const auto& body) LAMBDA {
      for (int t = 0; t < min(kWordTokens, job.tokens - first); ++t) {
        for (int p = 0, own = row; p < kWordPanels && own < outputs; ++p, own += kLanes) {
          body(t, p, own, size_t(first + t) * outputs + own);
        }
      }
    };
    each_result([&](int, int, int, size_t at) LAMBDA {
      __builtin_prefetch(projection.out + at, 1);
      if (job.residual) __builtin_prefetch(job.residual + at);
    });
    F32 totals[kWordTokens][kWordPanels] = {};
    for (int column = 0; column < columns; column += kRun) {
      add_run(rows[column / kRun], *tokens++, ceil_div(min(kRun, columns - column), 2), totals);
    }
    each_result([&](int t, int p, int own, size_t at) LAMBDA {
      F32 value = totals[t][p];
      if (projection.bias) value += load_some<F32>(projection.bias + own, outputs - own);
      if (job.residual) value += load_some<F32>(job.residual + at, outputs - own);
      store_some(projection.out + at, value, outputs - own);
    });
  }
}

inline bool suits_words(const LinearJob& job) {
  bool suits = kFastWords;
  for (int i = 0; i < job.count; ++i) {
    suits &= job.projections[i].matrix.format == kF16 || job.projections[i].matrix.format == kBf16;
  }
  return suits;
}

// As `linear`, without a norm or a gate. `input(token, temp)` gives a token's row, which it may write to `temp`.
template <class Input>
void linear_in_words(const LinearJob& job, const Input& input) {
  const int columns = job.projections[0].matrix.columns;
  const int runs = ceil_div(columns, kRun);
  const int tiles = ceil_div(job.tokens, kWordTokens);
  const size_t input_bytes = size_t(tiles) * runs * sizeof(InputRun);
  uint8_t* memory = scratch(input_bytes + job.threads * runs * sizeof(MatrixRun));
  InputRun* tokens = reinterpret_cast<InputRun*>(memory);
  const auto temp_of = [&](int thread) { return reinterpret_cast<MatrixRun*>(memory + input_bytes) + thread * runs; };

  // The last tile is filled up with its last token.
  parallel(job.threads, tiles * kWordTokens, [&](int token, int thread) {
    const float* x = input(min(token, job.tokens - 1), reinterpret_cast<float*>(temp_of(thread)));
    round_token(x, columns, tokens + token / kWordTokens * runs, token % kWordTokens);
  });
  const auto tasks_of = [&](int i) { return ceil_div(job.projections[i].matrix.rows, kWordRows); };
  int tasks = 0;
  for (int i = 0; i < job.count; ++i) tasks += tasks_of(i);
  parallel(job.threads, tasks, [&](int task, int thread) {
    int i = 0;
    while (task >= tasks_of(i)) task -= tasks_of(i++);
    multiply_words(job, job.projections[i], task * kWordRows, tokens, temp_of(thread));
  });
}

}  // namespace
}  // namespace jinfer
