// The state that a step acts on: a warp's registers, and the memory that it can reach.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>

#include "ptx/program.h"

namespace sim::ptx {

// Each lane of a register has 64 bits for the 64-bit types, and 32 bits for all others.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
T from_bits(Bits<T> bits) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(bits);
  } else {
    return T(bits);
  }
}

template <class T>
Bits<T> to_bits(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<Bits<T>>(value);
  } else {
    return Bits<T>(value);
  }
}

inline bool has_lane(u32 lanes, u32 lane) { return lanes >> lane & 1; }

template <class Action>
void for_each_lane(u32 lanes, Action action) {
  for (; lanes; lanes &= lanes - 1) action(u32(std::countr_zero(lanes)));
}

// What the warps of the running block have in common.
struct Block {
  const Launch* launch = nullptr;
  std::vector<u8> shared;
  std::vector<Range> known_allocations;
};

// Lanes that are at the same step.
struct Path {
  u32 step;
  u32 lanes;
  bool is_waiting = false;  // for other lanes of the warp
};

// A `cp.async` of one lane that has not been waited for.
struct PendingCopy {
  u32 lane;
  u32 group;
  u8* target;
  u32 bytes;
  std::array<u8, 16> data;
};

struct Warp {
  Block* block = nullptr;
  u8* registers = nullptr;
  u8* local = nullptr;  // the lanes' local memories, one after another
  u32 local_bytes = 0;
  u32 index = 0;
  u32 live_lanes = 0;
  std::vector<Path> paths;
  const Step* barrier = nullptr;  // at which the whole warp waits
  std::vector<PendingCopy> pending_copies;
  std::array<u32, kLanes> committed_groups{};

  template <class B = u32>
  B* lanes_of(Slot slot) const {
    return reinterpret_cast<B*>(registers + slot);
  }

  // Copies the values of these lanes into a register.
  template <class B>
  void write(Slot slot, const B* values, u32 lanes) {
    B* target = lanes_of<B>(slot);
    if (lanes == kAllLanes) {
      std::memcpy(target, values, kLanes * sizeof(B));
    } else {
      write_some(target, values, lanes);
    }
  }

  // The lanes in which a predicate is true.
  u32 lanes_where(Slot predicate) const {
    const u32* values = lanes_of(predicate);
    u32 lanes = 0;
    for (u32 lane = 0; lane < kLanes; ++lane) lanes |= (values[lane] & 1) << lane;
    return lanes;
  }

 private:
  template <class B>
  [[gnu::noinline]] static void write_some(B* __restrict target, const B* __restrict values, u32 lanes) {
    for (u32 lane = 0; lane < kLanes; ++lane) {
      B chosen = -B(lanes >> lane & 1);
      target[lane] = (values[lane] & chosen) | (target[lane] & ~chosen);
    }
  }
};

// Where a state space begins among generic addresses. No host address is as high as these windows.
constexpr u64 window_of(Space space) {
  return space == Space::kGeneric || space == Space::kGlobal ? 0 : u64(space) << 60;
}

using Pointers = std::array<u8*, kLanes>;

// Finds the memory that each lane addresses. Throws a `Fault` if an access is misaligned or out of bounds.
void locate(Warp& warp, Space space, Slot base, s64 offset, u32 bytes, u32 lanes, Pointers& pointers);

}  // namespace sim::ptx
