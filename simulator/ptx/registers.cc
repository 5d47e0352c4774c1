// Gives each register its place. PTX names thousands, so those that live within one basic block share places,
// which keeps a warp's registers in the processor's cache.
#include <algorithm>

#include "ptx/program.h"

namespace sim::ptx {
namespace {

struct Lifetime {
  bool is_seen = false;
  bool is_temporary = false;  // written first, without a guard, and used in that basic block alone
  u32 basic_block = 0;
  u32 last_step = 0;
};

std::vector<Lifetime> find_lifetimes(const Program& program, size_t registers) {
  std::vector<bool> begins_block(program.steps.size() + 1);
  for (u32 index = 0; index < program.steps.size(); ++index) {
    if (program.steps[index].flow != Flow::kBranch) continue;
    begins_block[index + 1] = true;
    begins_block[program.steps[index].value] = true;
  }
  std::vector<Lifetime> lifetimes(registers);
  u32 basic_block = 0;
  for (u32 index = 0; index < program.steps.size(); ++index) {
    const Step& step = program.steps[index];
    if (begins_block[index]) ++basic_block;
    auto note = [&](Slot slot, bool overwrites) {
      Lifetime& lifetime = lifetimes[slot];
      if (!lifetime.is_seen) lifetime = {true, overwrites, basic_block};
      if (lifetime.basic_block != basic_block) lifetime.is_temporary = false;
      lifetime.last_step = index;
    };
    if (step.guard != kNoSlot) note(step.guard, false);
    for (u32 i = step.outputs; i < step.slot_count; ++i) note(step.slots[i], false);
    for (u32 i = 0; i < step.outputs; ++i) note(step.slots[i], step.guard == kNoSlot);
  }
  return lifetimes;
}

}  // namespace

void allocate_registers(Program& program, const std::vector<bool>& is_wide) {
  std::vector<Lifetime> lifetimes = find_lifetimes(program, is_wide.size());
  std::vector<Slot> offsets(is_wide.size(), kNoSlot);
  std::vector<Slot> unused[2];  // narrow and wide places

  auto place = [&](Slot& slot) {
    std::vector<Slot>& reusable = unused[is_wide[slot]];
    if (offsets[slot] == kNoSlot && lifetimes[slot].is_temporary && !reusable.empty()) {
      offsets[slot] = reusable.back();
      reusable.pop_back();
    } else if (offsets[slot] == kNoSlot) {
      offsets[slot] = program.register_bytes;
      program.register_bytes += kLanes * (is_wide[slot] ? 8 : 4);
    }
    slot = offsets[slot];
  };

  for (Constant& constant : program.constants) place(constant.slot);
  for (SpecialRegister& special : program.special_registers) place(special.slot);
  for (u32 index = 0; index < program.steps.size(); ++index) {
    Step& step = program.steps[index];
    std::vector<Slot> numbers(step.slots.begin(), step.slots.begin() + step.slot_count);
    if (step.guard != kNoSlot) {
      numbers.push_back(step.guard);
      place(step.guard);
    }
    for (u32 i = 0; i < step.slot_count; ++i) place(step.slots[i]);
    for (Slot number : numbers) {
      Lifetime& lifetime = lifetimes[number];
      if (!lifetime.is_temporary || lifetime.last_step != index) continue;
      unused[is_wide[number]].push_back(offsets[number]);
      lifetime.is_temporary = false;
    }
  }
}

}  // namespace sim::ptx
