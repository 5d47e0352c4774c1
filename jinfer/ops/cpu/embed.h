// Looks rows up in a table of any format.
#pragma once

#include "formats.h"
#include "threads.h"

namespace jinfer {
namespace {

// Column `i` of a group's first row.
template <class Format>
INLINE float weight(const typename Format::Group& group, int i) {
  if constexpr (Format::kQuantized) {
    const int part = i * Format::kParts / kGroup;
    const uint8_t code = group.codes[i / 4][0] >> i % 4 * 8;
    const float scaled = group.factors[part][0] * ((Format::kZero ? code : int8_t(code)) - Format::kZero);
    return Format::kMins ? scaled - group.factors[Format::kMins * Format::kParts + part][0] : scaled;
  } else {
    return group.values[i][0];
  }
}

template <class Format>
__attribute__((noinline)) void store_first_row(const typename Format::Group& group, int count, float* out) {
  for (int i = 0; i < min(count, kGroup); ++i) out[i] = weight<Format>(group, i);
}

template <class Format>
void decode_row(const uint8_t* row, int columns, float* out) {
  for (int start = 0; start < columns; start += Format::kValues) {
    uint8_t block[Format::kBytes] = {};  // a row of floats may end inside a block
    memcpy(block, row + row_bytes<Format>(start), row_bytes<Format>(min(Format::kValues, columns - start)));
    Format::unpack(Block{block, 0}, [&](int g, const typename Format::Group& group) LAMBDA {
      store_first_row<Format>(group, columns - start, out + start + g * kGroup);
    });
  }
}

void embed(const EmbedJob& job) {
  const Matrix& table = job.table;
  with_format(table.format, [&](auto format) {
    using Format = decltype(format);
    parallel(job.threads, job.tokens, [&](int token, int) {
      const int id = job.ids[token];
      float* out = job.out + size_t(token) * table.columns;
      if (id >= 0 && id < table.rows) {
        decode_row<Format>(table.data + id * row_bytes<Format>(table.columns), table.columns, out);
      } else {
        for (int i = 0; i < table.columns; ++i) out[i] = __builtin_nanf("");
      }
    });
  });
}

}  // namespace
}  // namespace jinfer
