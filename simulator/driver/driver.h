// What the parts of the stand-in for NVIDIA's driver have in common.
#pragma once

#include <cuda.h>

#include <functional>

#include "driver/run.h"

namespace sim {

// The version of CUDA that the driver and the runtime claim to be.
constexpr int kCudaVersion = 13020;

// The device of the calling thread's context.
int current_device();
CUcontext context_of(int device);
int device_of(CUcontext context);

// A kernel launch, a copy or another piece of work, with all its arguments.
struct Work {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  std::function<void()> run;
};

// Does the work at once, in the calling thread, unless the stream is capturing a graph.
void submit(CUstream stream, Work work);
void add_captured_work(CUgraph graph, Work work);

Work kernel_work(const CUDA_KERNEL_NODE_PARAMS& launch);
Work copy_work(u64 target, u64 source, u64 bytes);
Work fill_work(u64 target, u32 value, u32 element_bytes, u64 elements);

constexpr int kHost = -1;

struct Allocation {
  Range range;  // which is empty for ordinary host memory
  int device = kHost;
  bool is_pooled = false;
};

Allocation allocation_at(u64 address);

// Fails the run unless these bytes are all in one allocation, or are ordinary host memory.
Allocation checked_allocation(u64 address, u64 bytes);

// Returns 0 if the device is full.
u64 allocate(int device, u64 bytes, bool is_pooled);
void release(u64 address);
u64 free_bytes(int device);

// The parts of `allocate`, for memory that is put together by several calls. `charge` returns false if the device is
// full, and gives memory back if `bytes` is negative.
u64 map_pages(u64 bytes);
bool charge(int device, s64 bytes);
void add_allocation(const Allocation& allocation);
bool remove_allocation(u64 address);

// At a synchronisation, a pool gives back what it holds beyond its release threshold.
void note_synchronisation();

}  // namespace sim
