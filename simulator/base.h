// The integer types and the error that all of the simulator uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

// Something that a GPU would refuse, or that the simulator does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Memory that nothing has written holds this byte, which reads as NaN in every floating-point type.
constexpr u8 kUnwritten = 0xFF;

constexpr u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// The addresses from `begin` up to, but not including, `end`.
struct Range {
  u64 begin = 0;
  u64 end = 0;

  bool holds(u64 address, u64 bytes) const { return address >= begin && address < end && bytes <= end - address; }
};

}  // namespace sim
