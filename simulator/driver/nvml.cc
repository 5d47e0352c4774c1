// A stand-in for NVML, which sees every GPU whatever CUDA_VISIBLE_DEVICES says.
#include <cstdio>
#include <span>

#include "driver/driver.h"

using namespace sim;

namespace {

// These are the values in nvml.h.
constexpr int kSuccess = 0;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

struct Memory {
  u64 total;
  u64 free;
  u64 used;
};

struct Field {
  unsigned id;
  unsigned scope;
  s64 timestamp;
  s64 latency;
  int type;
  int status;
  u64 value;
};

int answer(unsigned* result, unsigned value) {
  *result = value;
  return kSuccess;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return kSuccess; }
int nvmlShutdown() { return kSuccess; }

int nvmlSystemGetDriverVersion(char* version, unsigned length) {
  std::snprintf(version, length, "595.0.0");
  return kSuccess;
}

const char* nvmlErrorString(int error) { return error == kNotSupported ? "Not Supported" : "Not Found"; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, const void** handle) {
  unsigned bus = 0;
  std::sscanf(address, "%*x:%x", &bus);
  for (const Gpu& gpu : all_gpus()) {
    if (gpu.pci_bus() != int(bus)) continue;
    *handle = &gpu;
    return kSuccess;
  }
  return kNotFound;
}

// Only this process's allocations count.
int nvmlDeviceGetMemoryInfo(const void* handle, void* result) {
  const Gpu& gpu = *static_cast<const Gpu*>(handle);
  u64 free = gpu.memory_bytes;
  for (size_t device = 0; device < visible_gpus().size(); ++device) {
    if (visible_gpus()[device].position == gpu.position) free = free_bytes(device);
  }
  *static_cast<Memory*>(result) = {gpu.memory_bytes, free, gpu.memory_bytes - free};
  return kSuccess;
}

// Each GPU has 16 lanes of PCIe 4.0, and neither NVLink nor MIG.
int nvmlDeviceGetCurrPcieLinkGeneration(const void*, unsigned* generation) { return answer(generation, 4); }
int nvmlDeviceGetCurrPcieLinkWidth(const void*, unsigned* lanes) { return answer(lanes, 16); }
int nvmlDeviceGetNvLinkState(const void*, unsigned, int*) { return kNotSupported; }
int nvmlDeviceGetNvLinkCapability(const void*, unsigned, int, unsigned*) { return kNotSupported; }
int nvmlDeviceGetMigMode(const void*, unsigned*, unsigned*) { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV(const void*, void*) { return kNotSupported; }

int nvmlDeviceGetFieldValues(const void*, int count, void* values) {
  constexpr unsigned kNvLinkCount = 91;
  constexpr int kUnsignedInt = 1;
  for (Field& field : std::span(static_cast<Field*>(values), count)) {
    field = {.id = field.id, .type = kUnsignedInt, .status = field.id == kNvLinkCount ? kSuccess : kNotSupported};
  }
  return kSuccess;
}

}  // extern "C"
