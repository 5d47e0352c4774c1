// Recurrent state that is a sequence's last few rows of some input.
#pragma once

#include "../threads.h"
#include "../vectors.h"
#include "jobs.h"

namespace jinfer {
namespace {

// With the gaps between the spans.
inline int rows_in(Spans spans) {
  int end = 0;
  for (const Span* s = spans.first; s < spans.first + spans.count; ++s) end = max(end, s->count ? s->row + s->count : 0);
  return end;
}

// Calls body(span, row, thread) for each row of each span.
template <class Body>
void for_each_row(int threads, Spans spans, const Body& body) {
  parallel(threads, rows_in(spans), [&](int row, int thread) {
    for (const Span* s = spans.first; s < spans.first + spans.count; ++s) {
      if (row >= s->row && row < s->row + s->count) return body(*s, size_t(row), thread);
    }
  });
}

// What lies so many positions `back` from a row of the span; null before the start.
template <class T>
const T* earlier(const Window<T>& window, Span span, int row, int back) {
  const int index = row - span.row - back;
  if (span.position + index < 0) return nullptr;
  if (index >= 0) return window.rows + size_t(row - back) * window.width;
  return window.stored + (size_t((span.slot < 0 ? ~span.slot : span.slot) + 1) * window.kept + index) * window.width;
}

template <class T>
void slide(const Window<T>& window) {
  for (const Span* s = window.spans.first; s < window.spans.first + window.spans.count; ++s) {
    for (int j = 0; j < window.kept && s->count && s->slot >= 0; ++j) {
      if (const T* row = earlier(window, *s, s->row + s->count, window.kept - j)) {
        memcpy(window.stored + (size_t(s->slot) * window.kept + j) * window.width, row, window.width * sizeof(T));
      }
    }
  }
}

}  // namespace
}  // namespace jinfer
