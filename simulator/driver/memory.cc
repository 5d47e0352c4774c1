// The driver's calls that allocate memory. A device's memory is host memory, with the device's limit and accounts.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "driver/driver.h"

using namespace sim;

struct CUmemPoolHandle_st {
  u64 used = 0;
  u64 reserved = 0;  // taken from the device, whether it is in use or not
  u64 release_threshold = 0;
};

namespace {

constexpr u64 kGranule = 512;
constexpr u64 kContextBytes = 256 << 20;  // what the driver keeps for itself
constexpr u64 kLargeBytes = 1 << 20;      // from here on, a freed block's pages go back to the host
constexpr u64 kMostMarkedBytes = 4 << 20;

struct DeviceMemory {
  CUmemPoolHandle_st pool;
  u64 unpooled = 0;
  u64 peak = 0;
  // The last block that was freed is the next of its size to be used, so addresses repeat as they do on a GPU.
  std::map<u64, std::vector<u64>> freed_blocks;
};

std::recursive_mutex mutex;
auto& allocations = *new std::map<u64, Allocation>;
auto& memories = *new std::map<int, DeviceMemory>;

// A new block is marked as unwritten, but only at its start, so that a large one takes no memory until it is used.
// A dry run reads results that no kernel has written, and gets zeros.
u64 take_block(DeviceMemory& memory, u64 bytes) {
  std::vector<u64>& reusable = memory.freed_blocks[bytes];
  if (reusable.empty()) reusable.push_back(map_pages(bytes));
  u64 address = reusable.back();
  reusable.pop_back();
  if (!is_dry()) {
    std::memset(reinterpret_cast<void*>(address), kUnwritten, std::min(bytes, kMostMarkedBytes));
  } else if (bytes < kLargeBytes) {
    std::memset(reinterpret_cast<void*>(address), 0, bytes);
  }
  return address;
}

void publish(int device) {
  DeviceMemory& memory = memories[device];
  memory.peak = std::max(memory.peak, memory.unpooled + memory.pool.used);
  std::string gpu = "memory/" + std::to_string(visible_gpus()[device].position);
  set_count(gpu + "/bytes_in_use", memory.unpooled + memory.pool.used);
  set_count(gpu + "/bytes_held", memory.unpooled + memory.pool.reserved);
  set_count(gpu + "/peak_bytes_in_use", memory.peak);
}

void trim(int device, u64 bytes_to_keep) {
  CUmemPoolHandle_st& pool = memories[device].pool;
  u64 kept = std::clamp(bytes_to_keep, pool.used, pool.reserved);
  if (kept == pool.reserved) return;
  count("bytes_released_by_pools", pool.reserved - kept);
  pool.reserved = kept;
  publish(device);
}

int device_of_pool(CUmemoryPool pool) {
  for (auto& [device, memory] : memories) {
    if (&memory.pool == pool) return device;
  }
  fail("the memory pool is not known");
}

CUresult allocation_result(CUdeviceptr* pointer, u64 address) {
  *pointer = address;
  return address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

}  // namespace

u64 sim::map_pages(u64 bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) fail("the host cannot map " + std::to_string(bytes) + " bytes");
  return u64(pages);
}

Allocation sim::allocation_at(u64 address) {
  std::lock_guard lock(mutex);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin() || !std::prev(after)->second.range.holds(address, 1)) return {};
  return std::prev(after)->second;
}

Allocation sim::checked_allocation(u64 address, u64 bytes) {
  Allocation allocation = allocation_at(address);
  if (allocation.device != kHost && !allocation.range.holds(address, bytes)) {
    fail("an access of " + std::to_string(bytes) + " bytes runs past the end of its allocation");
  }
  return allocation;
}

u64 sim::free_bytes(int device) {
  std::lock_guard lock(mutex);
  u64 taken = kContextBytes + memories[device].unpooled + memories[device].pool.reserved;
  return std::max(visible_gpus()[device].memory_bytes, taken) - taken;
}

u64 sim::allocate(int device, u64 bytes, bool is_pooled) {
  std::lock_guard lock(mutex);
  DeviceMemory& memory = memories[device];
  u64 taken = round_up(std::max<u64>(bytes, 1), kGranule);
  u64 spare_in_pool = is_pooled ? memory.pool.reserved - memory.pool.used : 0;
  if (taken > free_bytes(device) + spare_in_pool) return 0;
  (is_pooled ? memory.pool.used : memory.unpooled) += taken;
  memory.pool.reserved = std::max(memory.pool.reserved, memory.pool.used);
  u64 address = take_block(memory, taken);
  allocations[address] = {{address, address + std::max<u64>(bytes, 1)}, device, is_pooled};
  count("allocations");
  publish(device);
  return address;
}

void sim::release(u64 address) {
  if (!address) return;
  std::lock_guard lock(mutex);
  Allocation allocation = allocation_at(address);
  if (allocation.range.begin != address || allocation.device == kHost) fail("memory is freed that is not allocated");
  DeviceMemory& memory = memories[allocation.device];
  u64 taken = round_up(allocation.range.end - address, kGranule);
  (allocation.is_pooled ? memory.pool.used : memory.unpooled) -= taken;
  if (taken >= kLargeBytes) madvise(reinterpret_cast<void*>(address), taken, MADV_DONTNEED);
  memory.freed_blocks[taken].push_back(address);
  allocations.erase(address);
  publish(allocation.device);
}

bool sim::charge(int device, s64 bytes) {
  std::lock_guard lock(mutex);
  if (bytes > s64(free_bytes(device))) return false;
  memories[device].unpooled += bytes;
  publish(device);
  return true;
}

void sim::add_allocation(const Allocation& allocation) {
  std::lock_guard lock(mutex);
  allocations[allocation.range.begin] = allocation;
}

bool sim::remove_allocation(u64 address) {
  std::lock_guard lock(mutex);
  return allocations.erase(address) > 0;
}

void sim::note_synchronisation() {
  std::lock_guard lock(mutex);
  count("synchronisations");
  trim(current_device(), memories[current_device()].pool.release_threshold);
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  return allocation_result(pointer, allocate(current_device(), bytes, false));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* pointer, size_t bytes, CUmemoryPool pool, CUstream) {
  std::lock_guard lock(mutex);
  return allocation_result(pointer, allocate(device_of_pool(pool), bytes, true));
}

CUresult cuMemFree(CUdeviceptr pointer) {
  release(pointer);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream) { return cuMemFree(pointer); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes(current_device());
  *total = visible_gpus()[current_device()].memory_bytes;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  std::lock_guard lock(mutex);
  *pool = &memories[device].pool;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  std::lock_guard lock(mutex);
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
    fail("a pool's attribute " + std::to_string(attribute) + " is set");
  pool->release_threshold = *static_cast<u64*>(value);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  std::lock_guard lock(mutex);
  u64& result = *static_cast<u64*>(value);
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    result = pool->release_threshold;
  } else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) {
    result = pool->reserved;
  } else if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) {
    result = pool->used;
  } else {
    fail("a pool's attribute " + std::to_string(attribute) + " is not known");
  }
  return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t bytes_to_keep) {
  std::lock_guard lock(mutex);
  trim(device_of_pool(pool), bytes_to_keep);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* pointer, size_t bytes, unsigned) {
  add_allocation({{u64(pointer), u64(pointer) + bytes}});
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* pointer) {
  return remove_allocation(u64(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  *pointer = reinterpret_cast<void*>(map_pages(bytes));
  return cuMemHostRegister(*pointer, bytes, flags);
}

CUresult cuMemFreeHost(void* pointer) {
  Range range = allocation_at(u64(pointer)).range;
  CUresult result = cuMemHostUnregister(pointer);
  if (result == CUDA_SUCCESS) munmap(pointer, range.end - range.begin);
  return result;
}
