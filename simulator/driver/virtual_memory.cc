// The driver's calls that reserve addresses and map memory to them, which JAX's default allocator uses.
#include <sys/mman.h>

#include "driver/driver.h"

using namespace sim;

namespace {

constexpr u64 kGranule = 2 << 20;

// The pages belong to the addresses, so a handle's contents last only while it is mapped.
struct PhysicalMemory {
  int device;
  s64 bytes;
  bool was_mapped = false;
};

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *bytes = kGranule;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long) {
  if (!charge(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = u64(new PhysicalMemory{properties->location.id, s64(bytes)});
  count("allocations");
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* memory = reinterpret_cast<PhysicalMemory*>(handle);
  charge(memory->device, -memory->bytes);
  delete memory;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t alignment, CUdeviceptr, unsigned long long) {
  alignment = std::max<u64>(alignment, kGranule);
  *pointer = round_up(map_pages(bytes + alignment), alignment);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
  munmap(reinterpret_cast<void*>(pointer), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  auto* memory = reinterpret_cast<PhysicalMemory*>(handle);
  if (memory->was_mapped) fail("mapping the same memory twice is not simulated");
  memory->was_mapped = true;
  add_allocation({{pointer, pointer + bytes}, memory->device});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t) {
  return remove_allocation(pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t, const CUmemAccessDesc* access, size_t count) {
  bool is_for_owner = count == 1 && access->location.id == allocation_at(pointer).device;
  if (!is_for_owner) fail("access to another GPU's memory is not simulated");
  return CUDA_SUCCESS;
}
