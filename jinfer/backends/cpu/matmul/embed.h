// Looks rows up in a table of any format.
#pragma once

#include "product.h"
#include "../threads.h"

namespace jinfer {
namespace {

void embed(const EmbedJob& job) {
  const Matrix& table = job.table;
  const FormatKernels& format = *kernels_for(table.format);
  parallel(job.threads, job.tokens, [&](int token, int) {
    const int id = job.ids[token];
    float* out = job.out + size_t(token) * table.columns;
    if (id >= 0 && id < table.rows) {
      return format.decode_row(table.data + id * format.row_bytes(table.columns), table.columns, out);
    }
    for (int i = 0; i < table.columns; ++i) out[i] = __builtin_nanf("");
  });
}

}  // namespace
}  // namespace jinfer
