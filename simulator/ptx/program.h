// A kernel in the form that is executed: a list of steps, each of which acts on all 32 lanes of a warp.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <vector>

#include "ptx/syntax.h"

namespace sim::ptx {

constexpr u32 kLanes = 32;
constexpr u32 kAllLanes = 0xFFFFFFFF;

// Names a register: by its number while a kernel is decoded, and then by its offset in a warp's registers.
using Slot = u32;
constexpr Slot kNoSlot = ~0u;

struct Step;
struct Warp;

// Executes a step for the lanes whose bits are set.
using Handler = void (*)(const Step& step, Warp& warp, u32 lanes);

enum class Flow : u8 {
  kNext,
  kBranch,  // to the step that `value` names
  kExit,
  kCollective,  // waits for the lanes that the last slot names
  kBarrier,     // the slots hold the barrier's number and its count of threads, which is 0 for the whole block
};

// An instruction becomes one step, or a few.
struct Step {
  Handler run = nullptr;
  Flow flow = Flow::kNext;
  bool guard_is_negated = false;
  u8 outputs = 0;  // the first slots are written, and the others are read
  u8 slot_count = 0;
  Slot guard = kNoSlot;
  Space space = Space::kGeneric;
  u32 line = 0;
  s64 value = 0;  // an address's offset, or another constant of the instruction
  std::array<Slot, 16> slots{};
};

using Dim3 = std::array<u32, 3>;

// What the special registers of one thread are computed from.
struct ThreadPlace {
  Dim3 grid;
  Dim3 block;
  Dim3 block_index;
  u32 dynamic_shared_start;
  u32 thread;  // counted through the whole block
};

struct SpecialRegister {
  Slot slot;
  u32 (*value)(const ThreadPlace&);
};

struct Constant {
  Slot slot;
  bool is_wide;
  u64 bits;
};

struct Program {
  std::string name;
  std::vector<Step> steps;
  std::vector<Constant> constants;
  std::vector<SpecialRegister> special_registers;
  u32 register_bytes = 0;  // of a warp
  u32 shared_bytes = 0;    // of a block, without the dynamic part
  u32 local_bytes = 0;     // of a thread
  bool has_barriers = false;
};

// Where each of a kernel's parameters lies in the bytes that a launch passes.
std::vector<Range> parameter_layout(const Function& kernel);

// Translates a kernel. `globals` has the address of each of the module's variables in global memory.
Program decode(const Module& module, const Function& kernel, const std::map<std::string, Range>& globals);

// Replaces the registers' numbers by offsets. `is_wide` says of each register whether it has 64 bits.
void allocate_registers(Program& program, const std::vector<bool>& is_wide);

struct Launch {
  Dim3 grid;
  Dim3 block;
  u32 dynamic_shared_bytes = 0;
  std::vector<u8> parameters;
  // The allocation that holds an address, or an empty range if the kernel may not touch it.
  std::function<Range(u64)> allocation_at;
};

// Runs a kernel to its end, one block after another. Throws a `Fault` where a GPU's behaviour is undefined.
void execute(const Program& program, const Launch& launch);

}  // namespace sim::ptx
