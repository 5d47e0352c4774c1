// Turns the addresses of a state space into host pointers, and checks every access.
#include <sstream>

#include "ptx/warp.h"

namespace sim::ptx {
namespace {

// A run of addresses that may be accessed, and the host address of its first byte.
struct Region {
  Range range;
  u64 host;
};

Range allocation_at(Block& block, u64 address) {
  for (const Range& known : block.known_allocations) {
    if (known.holds(address, 1)) return known;
  }
  return block.known_allocations.emplace_back(block.launch->allocation_at(address));
}

Region region_at(Warp& warp, Space space, u64 address, u32 lane) {
  Block& block = *warp.block;
  switch (space) {
    case Space::kShared:
      return {{0, block.shared.size()}, u64(block.shared.data())};
    case Space::kLocal:
      return {{0, warp.local_bytes}, u64(warp.local + lane * warp.local_bytes)};
    case Space::kParameter:
      return {{0, block.launch->parameters.size()}, u64(block.launch->parameters.data())};
    default:
      Range allocation = allocation_at(block, address);
      return {allocation, allocation.begin};
  }
}

// Shared addresses have 32 bits, so their arithmetic wraps there.
u64 address_mask(Space space) { return space == Space::kShared ? 0xFFFFFFFF : ~u64(0); }

[[noreturn]] void refuse(Space space, u64 address, u32 bytes, u32 lane, const char* reason) {
  const char* names[] = {"generic", "register", "global", "shared", "local", "parameter"};
  std::ostringstream text;
  text << "lane " << lane << " accesses " << bytes << " bytes at the " << names[int(space)] << " address 0x" << std::hex
       << address << ", which is " << reason;
  throw Fault(text.str());
}

u8* locate_one(Warp& warp, Space space, u64 address, u32 bytes, u32 lane) {
  for (Space windowed : {Space::kShared, Space::kLocal, Space::kParameter}) {
    if (space != Space::kGeneric || address >> 60 != window_of(windowed) >> 60) continue;
    space = windowed;
    address -= window_of(windowed);
  }
  Region region = region_at(warp, space, address, lane);
  if (!region.range.holds(address, bytes)) refuse(space, address, bytes, lane, "out of bounds");
  if (address % bytes) refuse(space, address, bytes, lane, "misaligned");
  return reinterpret_cast<u8*>(region.host + address - region.range.begin);
}

// Handles the common case, in which all the lanes make good accesses to one region. Returns whether that is so.
bool locate_together(Warp& warp, Space space, const u64* __restrict bases, s64 offset, u32 bytes, u32 lanes,
                     u8** __restrict pointers) {
  if (space == Space::kGeneric || space == Space::kLocal) return false;
  u64 mask = address_mask(space);
  u64 first = (bases[std::countr_zero(lanes)] + offset) & mask;
  Region region = region_at(warp, space, first, 0);
  if (!region.range.holds(first, bytes)) return false;
  u64 last_start = region.range.end - region.range.begin - bytes;
  u64 wrong_lanes = 0;
  for (u64 lane = 0; lane < kLanes; ++lane) {
    u64 address = (bases[lane] + offset) & mask;
    u64 start = address - region.range.begin;
    wrong_lanes |= u64((start > last_start) | ((address & (bytes - 1)) != 0)) << lane;
    pointers[lane] = reinterpret_cast<u8*>(region.host + start);
  }
  return (wrong_lanes & lanes) == 0;
}

}  // namespace

void locate(Warp& warp, Space space, Slot base, s64 offset, u32 bytes, u32 lanes, Pointers& pointers) {
  const u64* bases = warp.lanes_of<u64>(base);
  if (locate_together(warp, space, bases, offset, bytes, lanes, pointers.data())) return;
  for_each_lane(lanes, [&](u32 lane) {
    pointers[lane] = locate_one(warp, space, (bases[lane] + offset) & address_mask(space), bytes, lane);
  });
}

}  // namespace sim::ptx
