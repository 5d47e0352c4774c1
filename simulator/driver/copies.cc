// The driver's calls that copy and fill memory.
#include <cstring>

#include "driver/driver.h"

using namespace sim;

namespace {

// A dry run leaves out larger transfers within one GPU, whose pages would otherwise take the host's memory.
constexpr u64 kMostDryBytes = 1 << 20;

const char* direction(int target, int source) {
  if (source == kHost) return target == kHost ? "bytes_within_host" : "bytes_to_gpu";
  if (target == kHost) return "bytes_to_host";
  return target == source ? "bytes_within_gpus" : "bytes_between_gpus";
}

CUresult submitted(CUstream stream, Work work) {
  submit(stream, std::move(work));
  return CUDA_SUCCESS;
}

u64 on_device(CUdeviceptr pointer) {
  if (allocation_at(pointer).range.begin == 0) fail("a copy or a fill names device memory that is not allocated");
  return pointer;
}

}  // namespace

Work sim::copy_work(u64 target, u64 source, u64 bytes) {
  auto run = [=] {
    int target_device = checked_allocation(target, bytes).device;
    int source_device = checked_allocation(source, bytes).device;
    count("copies");
    count(direction(target_device, source_device), bytes);
    if (is_dry() && target_device == source_device && bytes > kMostDryBytes) return;
    std::memmove(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes);
  };
  return {CU_GRAPH_NODE_TYPE_MEMCPY, run};
}

Work sim::fill_work(u64 target, u32 value, u32 element_bytes, u64 elements) {
  auto run = [=] {
    checked_allocation(on_device(target), elements * element_bytes);
    count("fills");
    if (is_dry() && elements * element_bytes > kMostDryBytes) return;
    if (element_bytes == 1) std::fill_n(reinterpret_cast<u8*>(target), elements, value);
    if (element_bytes == 2) std::fill_n(reinterpret_cast<u16*>(target), elements, value);
    if (element_bytes == 4) std::fill_n(reinterpret_cast<u32*>(target), elements, value);
  };
  return {CU_GRAPH_NODE_TYPE_MEMSET, run};
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return submitted(stream, copy_work(target, source, bytes));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  return bytes ? cuMemcpyAsync(on_device(target), u64(source), bytes, stream) : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return bytes ? cuMemcpyAsync(u64(target), on_device(source), bytes, stream) : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return bytes ? cuMemcpyAsync(on_device(target), on_device(source), bytes, stream) : CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext, CUdeviceptr source, CUcontext, size_t bytes,
                           CUstream stream) {
  return cuMemcpyDtoDAsync(target, source, bytes, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return cuMemcpyHtoDAsync(target, source, bytes, nullptr);
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoHAsync(target, source, bytes, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t elements, CUstream stream) {
  return elements ? submitted(stream, fill_work(target, value, 1, elements)) : CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t elements, CUstream stream) {
  return elements ? submitted(stream, fill_work(target, value, 4, elements)) : CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char value, size_t elements) {
  return cuMemsetD8Async(target, value, elements, nullptr);
}

CUresult cuMemsetD32(CUdeviceptr target, unsigned value, size_t elements) {
  return cuMemsetD32Async(target, value, elements, nullptr);
}
