// What this process shares with `scripts/gpu-sim`, which started the run: its settings, its counts and its faults.
#pragma once

#include <vector>

#include "base.h"

namespace sim {

struct Gpu {
  int position;  // among all the simulated GPUs, whichever of them this process may see
  int capability;
  u64 memory_bytes;
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes_per_block;
  std::string name;

  int pci_bus() const { return 1 + position; }
};

const std::vector<Gpu>& all_gpus();

// The GPUs that CUDA_VISIBLE_DEVICES leaves, by their device numbers.
const std::vector<Gpu>& visible_gpus();

// Whether this process counts its kernels without executing them.
bool is_dry();

// Counts are kept in a file, so they outlive a process that is killed.
void count(const std::string& name, s64 amount = 1);
void set_count(const std::string& name, s64 value);

// Reports a fault, which fails the whole run, and ends this process.
[[noreturn]] void fail(const std::string& reason);

}  // namespace sim
