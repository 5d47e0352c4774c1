// The driver's calls that load modules and launch their kernels.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>

#include "driver/driver.h"
#include "ptx/program.h"

using namespace sim;

struct CUfunc_st {
  CUmodule module;
  const ptx::Function* source;
  std::vector<Range> parameters;
  std::shared_ptr<const ptx::Program> program;  // decoded at the first launch
  u32 most_dynamic_shared_bytes = 48 << 10;
};

struct CUmod_st {
  int device;
  std::string origin;  // the file that holds its PTX, for messages
  ptx::Module source;
  std::map<std::string, Range> globals;
  std::map<std::string, CUfunc_st> functions;
  std::mutex mutex;
};

namespace {

// simulator/ptxas puts this after each cubin, then a line that names the PTX's file, and then the PTX.
constexpr std::string_view kTrailer = "PTX follows: ";

const char* ptx_of(const void* image, std::string& origin) {
  const char* bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return bytes;
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  const char* end = bytes + std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                                     header.e_phoff + header.e_phnum * header.e_phentsize);
  if (std::strncmp(end, kTrailer.data(), kTrailer.size()) != 0) fail("a module has machine code but no PTX");
  const char* text = std::strchr(end, '\n') + 1;
  origin = "; the PTX is in " + std::string(end + kTrailer.size(), text - 1);
  return text;
}

// Machine code runs on its own generation of GPUs, from the one that it was compiled for.
bool runs_on(const ptx::Module& source, const Gpu& gpu) {
  int target = std::atoi(source.target.c_str() + std::strlen("sm_"));
  return target / 10 == gpu.capability / 10 && target <= gpu.capability;
}

bool allocate_globals(CUmod_st& module) {
  for (const ptx::Variable& variable : module.source.variables) {
    if (variable.space != ptx::Space::kGlobal) continue;
    u64 address = allocate(module.device, variable.bytes, false);
    if (!address) return false;
    module.globals[variable.name] = {address, address + variable.bytes};
    std::memset(reinterpret_cast<void*>(address), 0, variable.bytes);
    std::ranges::copy(variable.initial, reinterpret_cast<u8*>(address));
  }
  return true;
}

template <class Action>
void reporting_faults(const std::string& origin, Action action) {
  try {
    action();
  } catch (const Fault& fault) {
    fail(fault.what() + origin);
  }
}

std::shared_ptr<const ptx::Program> program_of(CUfunc_st& function) {
  CUmod_st& module = *function.module;
  std::lock_guard lock(module.mutex);
  if (!function.program) {
    reporting_faults(module.origin, [&] {
      function.program = std::make_shared<ptx::Program>(ptx::decode(module.source, *function.source, module.globals));
    });
  }
  return function.program;
}

void check_launch(const CUfunc_st& function, const ptx::Launch& launch) {
  auto refuse = [&](const std::string& reason) {
    fail("the kernel " + function.source->name + " is launched " + reason);
  };
  u64 threads = u64(launch.block[0]) * launch.block[1] * launch.block[2];
  if (function.module->device != current_device()) refuse("on another GPU than it was loaded on");
  if (threads == 0 || threads > function.source->max_threads) refuse("with " + std::to_string(threads) + " threads");
  if (std::ranges::count(launch.grid, 0u) || launch.grid[0] > 0x7FFFFFFF ||
      std::max(launch.grid[1], launch.grid[2]) > 0xFFFF) {
    refuse("with a grid that is empty or too large");
  }
  if (launch.dynamic_shared_bytes > function.most_dynamic_shared_bytes) refuse("with too much shared memory");
}

// XLA numbers its kernels, as in "loop_add_fusion_3". The counts leave the numbers out.
std::string without_number(const std::string& name) { return name.substr(0, name.find_last_not_of("_0123456789") + 1); }

}  // namespace

Work sim::kernel_work(const CUDA_KERNEL_NODE_PARAMS& call) {
  CUfunc_st& function = *call.func;
  if (call.extra) fail("a launch passes its arguments in `extra`, which is not simulated");
  auto launch = std::make_shared<ptx::Launch>();
  launch->grid = {call.gridDimX, call.gridDimY, call.gridDimZ};
  launch->block = {call.blockDimX, call.blockDimY, call.blockDimZ};
  launch->dynamic_shared_bytes = call.sharedMemBytes;
  check_launch(function, *launch);
  for (size_t i = 0; i < function.parameters.size(); ++i) {
    auto [begin, end] = function.parameters[i];
    launch->parameters.resize(end);
    std::memcpy(&launch->parameters[begin], call.kernelParams[i], end - begin);
  }
  launch->allocation_at = [device = function.module->device](u64 address) {
    Allocation allocation = allocation_at(address);
    if (allocation.device != device && allocation.device != kHost) return Range{};
    // LLVM may widen a load to the 16 aligned bytes that hold it.
    return Range{allocation.range.begin, round_up(allocation.range.end, 16)};
  };
  std::shared_ptr<const ptx::Program> program = is_dry() ? nullptr : program_of(function);
  std::string counter = "kernels_by_name/" + without_number(function.source->name);
  auto run = [=, origin = function.module->origin] {
    count("kernels");
    count(counter);
    if (program) reporting_faults(origin, [&] { ptx::execute(*program, *launch); });
  };
  return {CU_GRAPH_NODE_TYPE_KERNEL, run};
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  auto module = std::make_unique<CUmod_st>();
  module->device = current_device();
  const char* text = ptx_of(image, module->origin);
  reporting_faults(module->origin, [&] { module->source = ptx::parse(text); });
  if (text != image && !runs_on(module->source, visible_gpus()[module->device])) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (!allocate_globals(*module)) {
    cuModuleUnload(module.release());
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  count("modules");
  *loaded = module.release();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule* loaded, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(loaded, image);
}

CUresult cuModuleLoadFatBinary(CUmodule* loaded, const void* image) { return cuModuleLoadData(loaded, image); }

CUresult cuModuleUnload(CUmodule module) {
  for (const auto& [name, range] : module->globals) release(range.begin);
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const ptx::Function* source = module->source.find(name);
  if (!source) return CUDA_ERROR_NOT_FOUND;
  std::lock_guard lock(module->mutex);
  *function = &module->functions.try_emplace(name, module, source, ptx::parameter_layout(*source)).first->second;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* pointer, size_t* bytes, CUmodule module, const char* name) {
  if (!module->globals.contains(name)) return CUDA_ERROR_NOT_FOUND;
  Range range = module->globals.at(name);
  if (pointer) *pointer = range.begin;
  if (bytes) *bytes = range.end - range.begin;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    if (value > visible_gpus()[function->module->device].shared_bytes_per_block) return CUDA_ERROR_INVALID_VALUE;
    function->most_dynamic_shared_bytes = value;
  } else if (attribute != CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    fail("a kernel's attribute " + std::to_string(attribute) + " is set, which is not simulated");
  }
  return CUDA_SUCCESS;
}

// XLA asks for the last two only to log them. They belong to the machine code, which is not read.
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) {
    *value = function->source->max_threads;
  } else if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS || attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) {
    *value = 0;
  } else {
    fail("a kernel's attribute " + std::to_string(attribute) + " is not known");
  }
  return CUDA_SUCCESS;
}

// There is no cache to configure.
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  submit(stream,
         kernel_work({function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, arguments, extra}));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  if (config->numAttrs > 0)
    fail("a launch has the attribute " + std::to_string(config->attrs[0].id) + ", which is not known");
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments,
                        extra);
}
