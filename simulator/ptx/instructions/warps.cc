// The instructions with which the lanes of a warp exchange values. Their last operand names the lanes that take part.
#include <algorithm>

#include "ptx/table.h"

namespace sim::ptx {
namespace {

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// The slots are the result, whether the source lane was in range, and the operands a, b and c.
template <Shuffle mode>
void shuffle(const Step& step, Warp& warp, u32 lanes) {
  const u32* values = warp.lanes_of(step.slots[2]);
  const u32* b = warp.lanes_of(step.slots[3]);
  const u32* c = warp.lanes_of(step.slots[4]);
  u32 sources[kLanes];
  u32 in_range[kLanes];
  for (s32 lane = 0; lane < s32(kLanes); ++lane) {
    s32 distance = b[lane] & 31;
    s32 segment = c[lane] >> 8 & 31;
    s32 bound = (lane & segment) | (c[lane] & 31 & ~segment);
    s32 source = (lane & segment) | (distance & ~segment);
    if (mode == Shuffle::kUp) source = lane - distance;
    if (mode == Shuffle::kDown) source = lane + distance;
    if (mode == Shuffle::kButterfly) source = lane ^ distance;
    in_range[lane] = mode == Shuffle::kUp ? source >= bound : source <= bound;
    sources[lane] = in_range[lane] ? source : lane;
  }
  u32 results[kLanes];
  // The value of a lane that takes no part is undefined, so it reads as unwritten memory does.
  for (u32 lane = 0; lane < kLanes; ++lane) results[lane] = values[sources[lane]] | ((lanes >> sources[lane] & 1) - 1);
  warp.write(step.slots[0], results, lanes);
  warp.write(step.slots[1], in_range, lanes);
}

template <Shuffle mode>
void decode_shuffle(Decoder& decoder) {
  decoder.expect_operands(5);
  std::vector<Operand> targets = decoder.operand(0).members();
  std::vector<Slot> inputs;
  for (size_t i = 1; i < 5; ++i) inputs.push_back(decoder.read(decoder.operand(i), kU32));
  Slot in_range = targets.size() > 1 ? decoder.write(targets[1], kPredicate) : decoder.temporary(kPredicate);
  decoder.emit(shuffle<mode>, {decoder.write(targets[0], kU32), in_range}, inputs).flow = Flow::kCollective;
}

// Gives each lane `Summary(values, members)`, where the members are the running lanes of its mask.
template <class Summary>
void summarise(const Step& step, Warp& warp, u32 lanes) {
  const u32* values = warp.lanes_of(step.slots[1]);
  const u32* masks = warp.lanes_of(step.slots[2]);
  u32 results[kLanes] = {};
  u32 last_members = 0;
  u32 last_result = 0;
  for_each_lane(lanes, [&](u32 lane) {
    if ((masks[lane] & lanes) != last_members) {
      last_members = masks[lane] & lanes;
      last_result = Summary()(values, last_members);
    }
    results[lane] = last_result;
  });
  warp.write(step.slots[0], results, lanes);
}

template <class Summary>
void add_summary(Table& table, const std::string& opcodes, Type result, Type input, Summary) {
  table.add_decoder(opcodes, [=](Decoder& decoder) {
    decoder.expect_operands(3);
    std::vector<Slot> inputs{decoder.read(decoder.operand(1), input), decoder.read(decoder.operand(2), kU32)};
    decoder.emit(summarise<Summary>, {decoder.write(decoder.operand(0), result)}, inputs).flow = Flow::kCollective;
  });
}

// `Outcome` gets the members that voted yes, and all the members.
template <class Outcome>
void add_vote(Table& table, const std::string& opcode, Type result, Outcome) {
  add_summary(table, opcode, result, kPredicate, [](const u32* votes, u32 members) {
    u32 ballot = 0;
    for_each_lane(members, [&](u32 lane) { ballot |= votes[lane] << lane; });
    return u32(Outcome()(ballot, members));
  });
}

template <class Combine>
void add_reduction(Table& table, const std::string& opcodes, Combine) {
  add_summary(table, opcodes, kU32, kU32, [](const u32* values, u32 members) {
    u32 result = values[std::countr_zero(members)];
    for_each_lane(members & (members - 1), [&](u32 lane) { result = Combine()(result, values[lane]); });
    return result;
  });
}

void decode_active_mask(Decoder& decoder) {
  Handler run = [](const Step& step, Warp& warp, u32 lanes) {
    for_each_lane(lanes, [&](u32 lane) { warp.lanes_of(step.slots[0])[lane] = lanes; });
  };
  decoder.emit(run, {decoder.write(decoder.operand(0), kU32)}, {});
}

void decode_warp_barrier(Decoder& decoder) {
  Slot members = decoder.read(decoder.operand(0), kU32);
  decoder.emit([](const Step&, Warp&, u32) {}, {}, {members}).flow = Flow::kCollective;
}

}  // namespace

void add_warp_instructions(Table& table) {
  table.add_decoder("shfl.sync.up.b32", decode_shuffle<Shuffle::kUp>);
  table.add_decoder("shfl.sync.down.b32", decode_shuffle<Shuffle::kDown>);
  table.add_decoder("shfl.sync.bfly.b32", decode_shuffle<Shuffle::kButterfly>);
  table.add_decoder("shfl.sync.idx.b32", decode_shuffle<Shuffle::kIndex>);
  table.add_decoder("activemask.b32", decode_active_mask);
  table.add_decoder("bar.warp.sync", decode_warp_barrier);
  add_vote(table, "vote.sync.ballot.b32", kU32, [](u32 yes, u32) { return yes; });
  add_vote(table, "vote.sync.any.pred", kPredicate, [](u32 yes, u32) { return yes != 0; });
  add_vote(table, "vote.sync.all.pred", kPredicate, [](u32 yes, u32 all) { return yes == all; });
  add_vote(table, "vote.sync.uni.pred", kPredicate, [](u32 yes, u32 all) { return yes == 0 || yes == all; });
  add_reduction(table, "redux.sync.add.{u32,s32}", [](u32 a, u32 b) { return a + b; });
  add_reduction(table, "redux.sync.min.u32", [](u32 a, u32 b) { return std::min(a, b); });
  add_reduction(table, "redux.sync.max.u32", [](u32 a, u32 b) { return std::max(a, b); });
  add_reduction(table, "redux.sync.min.s32", [](s32 a, s32 b) { return std::min(a, b); });
  add_reduction(table, "redux.sync.max.s32", [](s32 a, s32 b) { return std::max(a, b); });
  add_reduction(table, "redux.sync.and.b32", [](u32 a, u32 b) { return a & b; });
  add_reduction(table, "redux.sync.or.b32", [](u32 a, u32 b) { return a | b; });
  add_reduction(table, "redux.sync.xor.b32", [](u32 a, u32 b) { return a ^ b; });
}

}  // namespace sim::ptx
