// Stand-ins for the little of CUDA's runtime, cuBLAS and cuDNN that XLA and JAX call. They compute nothing.
#include "driver/driver.h"

using namespace sim;

namespace {

constexpr int kSuccess = 0;

int answer(int* result, int value) {
  *result = value;
  return kSuccess;
}

}  // namespace

extern "C" {

// The plugin registers the kernels that were compiled into it. To use one, it needs a call that is not known.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

int cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }
int cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
int cudaGetDeviceCount(int* count) { return answer(count, visible_gpus().size()); }

// A program's callback into Python moves its arguments and results with these.
int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int, CUstream stream) {
  return bytes ? cuMemcpyAsync(CUdeviceptr(target), CUdeviceptr(source), bytes, stream) : CUDA_SUCCESS;
}

int cudaStreamSynchronize(CUstream stream) { return cuStreamSynchronize(stream); }

// An error ends the process, so there never is a last one.
int cudaGetLastError() { return kSuccess; }
int cudaPeekAtLastError() { return kSuccess; }

// XLA does not compile without a handle of a cuDNN that is new enough, though it runs nothing with it.
int cudnnGetProperty(int property, int* value) {
  constexpr int kVersion[] = {9, 99, 0};
  return answer(value, kVersion[property]);
}

size_t cudnnGetVersion() { return 99900; }

int cudnnCreate(void** handle) {
  *handle = handle;
  return kSuccess;
}

int cudnnDestroy(void*) { return kSuccess; }

}  // extern "C"
