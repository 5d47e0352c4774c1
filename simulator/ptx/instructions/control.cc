// Branches, calls, barriers and fences.
#include "ptx/table.h"

namespace sim::ptx {
namespace {

// The forms are `call (results), name, (arguments)`, in which either list may be missing.
void decode_call(Decoder& decoder) {
  std::vector<Operand> results;
  size_t name = 0;
  if (decoder.operand(0).kind == Operand::kGroup) {
    results = decoder.operand(0).parts;
    name = 1;
  }
  std::vector<Operand> arguments;
  if (decoder.operands().size() > name + 1) arguments = decoder.operand(name + 1).parts;
  decoder.emit_call(decoder.operand(name).text, results, arguments);
}

void decode_barrier(Decoder& decoder) {
  Slot number = decoder.read(decoder.operand(0), kU32);
  Slot threads = decoder.operands().size() > 1 ? decoder.read(decoder.operand(1), kU32) : decoder.constant(0, kU32);
  decoder.emit(nullptr, {}, {number, threads}).flow = Flow::kBarrier;
}

void trap(const Step&, Warp&, u32) { throw Fault("the kernel traps"); }

}  // namespace

void add_control_instructions(Table& table) {
  table.add_decoder("bra{,.uni}", [](Decoder& decoder) { decoder.emit_branch(decoder.operand(0).text); });
  table.add_decoder("call{,.uni}", decode_call);
  table.add_decoder("ret{,.uni}", [](Decoder& decoder) { decoder.emit_return(); });
  table.add_decoder("exit", [](Decoder& decoder) { decoder.emit(nullptr, {}, {}).flow = Flow::kExit; });
  table.add_decoder("trap", [](Decoder& decoder) { decoder.emit(trap, {}, {}); });
  table.add_decoder("{bar,barrier}{,.cta}.sync{,.aligned}", decode_barrier);
  // Every access is seen by all threads at once, so a fence has nothing to order.
  table.add_decoder("membar.{cta,gl,sys}", [](Decoder&) {});
  table.add_decoder("fence{,.sc,.acq_rel,.acquire,.release}.{cta,gpu,sys}", [](Decoder&) {});
}

}  // namespace sim::ptx
