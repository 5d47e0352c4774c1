// The handler of sparse attention's indexer.
#pragma once

#include "../binding.h"
#include "jobs.h"

namespace jinfer {
namespace {

// Without `q`, it only stores the keys.
HANDLER(indexer, In<float> q, In<float> k, In<float> q_norm, In<float> k_norm, In<float> rotation, In<int32_t> spans,
        In<int32_t> pages, InOut<void> keys, InOut<void> parts, Out<int32_t> chosen, float q_epsilon, float k_epsilon,
        bool interleaved, bool halves) {
  const int size = keys.dimension(1);
  const int group = parts.dimension(2);
  cpu.level.sparse.indexer({cpu.threads, q.dimension(1) / size, size, group, chosen.dimension(1), q, k,
                            {q_norm, q_epsilon}, {k_norm, k_epsilon},
                            rotation, rotation.dimension(2), interleaved,
                            spans.as<Span>(), spans.dimension(0), pages, pages.dimension(1),
                            halves, keys, parts, chosen});
}

}  // namespace
}  // namespace jinfer
