// The driver's calls that say what a pointer points to.
#include <algorithm>

#include "driver/driver.h"

using namespace sim;

namespace {

// Ordinary host memory has zero for every attribute.
void describe(const Allocation& allocation, CUpointer_attribute attribute, void* value) {
  bool is_known = allocation.range.begin != 0;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *static_cast<unsigned*>(value) = 0;
      if (is_known)
        *static_cast<unsigned*>(value) = allocation.device == kHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      return;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      *static_cast<CUcontext*>(value) = is_known ? context_of(std::max(allocation.device, 0)) : nullptr;
      return;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int*>(value) = std::max(allocation.device, 0);
      return;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      *static_cast<u64*>(value) = allocation.range.begin;
      return;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      *static_cast<u64*>(value) = allocation.range.end - allocation.range.begin;
      return;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      *static_cast<unsigned*>(value) = 0;
      return;
    default:
      fail("a pointer's attribute " + std::to_string(attribute) + " is not known");
  }
}

}  // namespace

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  Allocation allocation = allocation_at(pointer);
  if (!allocation.range.begin) return CUDA_ERROR_INVALID_VALUE;
  describe(allocation, attribute, value);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr pointer) {
  for (unsigned i = 0; i < count; ++i) describe(allocation_at(pointer), attributes[i], values[i]);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr pointer) {
  Range range = allocation_at(pointer).range;
  if (!range.begin) return CUDA_ERROR_NOT_FOUND;
  if (base) *base = range.begin;
  if (bytes) *bytes = range.end - range.begin;
  return CUDA_SUCCESS;
}
