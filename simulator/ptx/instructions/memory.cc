// Loads, stores, atomic updates and asynchronous copies.
#include <set>

#include "ptx/numbers.h"
#include "ptx/table.h"

namespace sim::ptx {
namespace {

// These say how an access is cached or ordered. Here every access goes straight to memory, in program order.
const auto& kHints = *new std::set<std::string>{
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
    "nc",
    "weak",
    "volatile",
    "relaxed",
    "acquire",
    "release",
    "acq_rel",
    "cta",
    "gpu",
    "sys",
    "noftz",
    "L1::evict_normal",
    "L1::evict_unchanged",
    "L1::evict_first",
    "L1::evict_last",
    "L1::no_allocate",
    "L2::evict_normal",
    "L2::evict_first",
    "L2::evict_last",
    "L2::64B",
    "L2::128B",
    "L2::256B",
};

// What the modifiers of a memory instruction say.
struct Access {
  Space space = Space::kGeneric;
  u32 elements = 1;
  size_t policy_operands = 0;  // `.L2::cache_hint` adds a last operand
  std::string rest;            // the other modifiers, such as "add.f32"

  explicit Access(const Decoder& decoder) {
    for (const std::string& modifier : decoder.modifiers()) {
      if (space_named(modifier)) {
        space = *space_named(modifier);
      } else if (modifier == "v2" || modifier == "v4") {
        elements = modifier[1] - '0';
      } else if (modifier == "L2::cache_hint") {
        policy_operands = 1;
      } else if (!kHints.contains(modifier)) {
        rest += rest.empty() ? modifier : "." + modifier;
      }
    }
  }

  Type type() const {
    if (!type_named(rest)) throw Fault("the instruction is not known");
    return *type_named(rest);
  }

  std::vector<Operand> registers(const Operand& operand) const {
    if (operand.members().size() != elements) throw Fault("the vector has the wrong number of registers");
    return operand.members();
  }
};

// The address is the step's first input.
void emit_access(Decoder& decoder, Handler run, const std::vector<Slot>& outputs, Address address,
                 std::vector<Slot> inputs) {
  inputs.insert(inputs.begin(), address.base);
  Step& step = decoder.emit(run, outputs, inputs);
  step.space = address.space;
  step.value = address.offset;
}

Pointers locate_access(const Step& step, Warp& warp, u32 bytes, u32 lanes) {
  Pointers pointers;
  locate(warp, step.space, step.slots[step.outputs], step.value, bytes, lanes, pointers);
  return pointers;
}

template <class T, u32 elements>
struct Load {
  static void run(const Step& step, Warp& warp, u32 lanes) {
    Pointers pointers = locate_access(step, warp, elements * sizeof(T), lanes);
    T loaded[kLanes][elements] = {};
    for_each_lane(lanes, [&](u32 lane) { std::memcpy(loaded[lane], pointers[lane], sizeof loaded[lane]); });
    Bits<T> values[elements][kLanes];
    for (u32 lane = 0; lane < kLanes; ++lane) {
      for (u32 i = 0; i < elements; ++i) values[i][lane] = to_bits(loaded[lane][i]);
    }
    for (u32 i = 0; i < elements; ++i) warp.write(step.slots[i], values[i], lanes);
  }
};

template <class T, u32 elements>
struct Store {
  static void run(const Step& step, Warp& warp, u32 lanes) {
    Pointers pointers = locate_access(step, warp, elements * sizeof(T), lanes);
    for_each_lane(lanes, [&](u32 lane) {
      T values[elements];
      for (u32 i = 0; i < elements; ++i) values[i] = T(warp.lanes_of<Bits<T>>(step.slots[1 + i])[lane]);
      std::memcpy(pointers[lane], values, sizeof values);
    });
  }
};

template <template <class, u32> class Transfer, u32 elements>
Handler transfer_of(Type type) {
  bool is_signed = type.kind == Type::kSigned;
  if (type.bits == 8) return is_signed ? Transfer<s8, elements>::run : Transfer<u8, elements>::run;
  if (type.bits == 16) return is_signed ? Transfer<s16, elements>::run : Transfer<u16, elements>::run;
  return type.is_wide() ? Transfer<u64, elements>::run : Transfer<u32, elements>::run;
}

template <template <class, u32> class Transfer>
Handler transfer_of(const Access& access) {
  if (access.elements == 1) return transfer_of<Transfer, 1>(access.type());
  return access.elements == 2 ? transfer_of<Transfer, 2>(access.type()) : transfer_of<Transfer, 4>(access.type());
}

void decode_load(Decoder& decoder) {
  Access access(decoder);
  decoder.expect_operands(2 + access.policy_operands);
  std::vector<Slot> outputs;
  for (const Operand& target : access.registers(decoder.operand(0)))
    outputs.push_back(decoder.write(target, access.type()));
  emit_access(decoder, transfer_of<Load>(access), outputs, decoder.address(decoder.operand(1), access.space), {});
}

void decode_store(Decoder& decoder) {
  Access access(decoder);
  decoder.expect_operands(2 + access.policy_operands);
  std::vector<Slot> inputs;
  for (const Operand& source : access.registers(decoder.operand(1)))
    inputs.push_back(decoder.read(source, access.type()));
  emit_access(decoder, transfer_of<Store>(access), {}, decoder.address(decoder.operand(0), access.space), inputs);
}

// The slots are the old value, the address, and the operands b and c. The lanes take their turns in order.
template <class T, class Update>
void update_atomically(const Step& step, Warp& warp, u32 lanes) {
  Pointers pointers = locate_access(step, warp, sizeof(T), lanes);
  for_each_lane(lanes, [&](u32 lane) {
    T& memory = *reinterpret_cast<T*>(pointers[lane]);
    T old = memory;
    T b = from_bits<T>(warp.lanes_of<Bits<T>>(step.slots[2])[lane]);
    if constexpr (std::is_invocable_v<Update, T, T>) {
      memory = Update()(old, b);
    } else {
      memory = Update()(old, b, from_bits<T>(warp.lanes_of<Bits<T>>(step.slots[3])[lane]));
    }
    warp.lanes_of<Bits<T>>(step.slots[0])[lane] = to_bits(old);
  });
}

struct Atomic {
  Handler run;
  Type type;
  size_t inputs;
};

template <class T, class Update>
Atomic atomic(Update) {
  return {update_atomically<T, Update>, type_of<T>(), std::is_invocable_v<Update, T, T> ? 1u : 2u};
}

template <class T>
void add_integer_atomics(std::map<std::string, Atomic>& atomics, const std::string& bits) {
  using Signed = std::make_signed_t<T>;
  atomics["add.u" + bits] = atomic<T>([](T old, T b) { return old + b; });
  atomics["add.s" + bits] = atomics["add.u" + bits];
  atomics["min.u" + bits] = atomic<T>([](T old, T b) { return std::min(old, b); });
  atomics["max.u" + bits] = atomic<T>([](T old, T b) { return std::max(old, b); });
  atomics["min.s" + bits] = atomic<Signed>([](Signed old, Signed b) { return std::min(old, b); });
  atomics["max.s" + bits] = atomic<Signed>([](Signed old, Signed b) { return std::max(old, b); });
  atomics["and.b" + bits] = atomic<T>([](T old, T b) { return old & b; });
  atomics["or.b" + bits] = atomic<T>([](T old, T b) { return old | b; });
  atomics["xor.b" + bits] = atomic<T>([](T old, T b) { return old ^ b; });
  atomics["exch.b" + bits] = atomic<T>([](T, T b) { return b; });
  atomics["cas.b" + bits] = atomic<T>([](T old, T b, T c) { return old == b ? c : old; });
}

std::map<std::string, Atomic> list_atomics() {
  std::map<std::string, Atomic> atomics;
  add_integer_atomics<u32>(atomics, "32");
  add_integer_atomics<u64>(atomics, "64");
  atomics["inc.u32"] = atomic<u32>([](u32 old, u32 b) { return old >= b ? 0 : old + 1; });
  atomics["dec.u32"] = atomic<u32>([](u32 old, u32 b) { return old == 0 || old > b ? b : old - 1; });
  atomics["add.f64"] = atomic<double>([](double old, double b) { return old + b; });
  atomics["add.f32"] =
      atomic<float>([](float old, float b) { return flush_subnormal(flush_subnormal(old) + flush_subnormal(b)); });
  atomics["add.f16"] =
      atomic<u16>([](u16 old, u16 b) { return Float16::narrow(Float16::widen(old) + Float16::widen(b)); });
  return atomics;
}

// `red` is `atom` without a result.
template <bool has_result>
void decode_atomic(Decoder& decoder) {
  static const auto& atomics = *new std::map(list_atomics());
  Access access(decoder);
  if (!atomics.contains(access.rest) || access.elements > 1) throw Fault("the instruction is not known");
  const Atomic& update = atomics.at(access.rest);
  size_t first_input = has_result ? 2 : 1;
  decoder.expect_operands(first_input + update.inputs + access.policy_operands);
  std::vector<Slot> inputs;
  for (size_t i = 0; i < update.inputs; ++i)
    inputs.push_back(decoder.read(decoder.operand(first_input + i), update.type));
  Slot old = has_result ? decoder.write(decoder.operand(0), update.type) : decoder.temporary(update.type);
  emit_access(decoder, update.run, {old}, decoder.address(decoder.operand(first_input - 1), access.space), inputs);
}

// The slots are the shared address, the global address, the bytes to write, and how many of them to read.
// The data arrives only when it is waited for, so a kernel that reads it too early finds unwritten memory.
void start_copy(const Step& step, Warp& warp, u32 lanes) {
  u32 bytes = warp.lanes_of(step.slots[2])[0];
  Pointers targets = locate_access(step, warp, bytes, lanes);
  for_each_lane(lanes, [&](u32 lane) {
    PendingCopy copy{lane, warp.committed_groups[lane], targets[lane], bytes, {}};
    u32 source_bytes = warp.lanes_of(step.slots[3])[lane];
    if (source_bytes > bytes) throw Fault("a copy reads more than it writes");
    if (source_bytes > 0) {
      Pointers sources;
      locate(warp, Space::kGlobal, step.slots[1], 0, source_bytes == bytes ? bytes : 1, 1u << lane, sources);
      std::memcpy(copy.data.data(), sources[lane], source_bytes);
    }
    std::memset(copy.target, kUnwritten, bytes);
    warp.pending_copies.push_back(copy);
  });
}

void commit_copies(const Step&, Warp& warp, u32 lanes) {
  for_each_lane(lanes, [&](u32 lane) { ++warp.committed_groups[lane]; });
}

// The step's value is the number of the latest groups that may stay pending.
void wait_for_copies(const Step& step, Warp& warp, u32 lanes) {
  std::erase_if(warp.pending_copies, [&](const PendingCopy& copy) {
    bool is_due = has_lane(lanes, copy.lane) && warp.committed_groups[copy.lane] - copy.group > step.value;
    if (is_due) std::memcpy(copy.target, copy.data.data(), copy.bytes);
    return is_due;
  });
}

void decode_copy(Decoder& decoder) {
  size_t operands = decoder.operands().size() - Access(decoder).policy_operands;
  u64 bytes = literal_bits(decoder.operand(2).text, kU32);
  if (bytes != 4 && bytes != 8 && bytes != 16) throw Fault("a copy must have 4, 8 or 16 bytes");
  Address source = decoder.address(decoder.operand(1), Space::kGlobal);
  Handler add = lanewise([](u64 a, u64 b) { return a + b; });
  Slot start = decoder.compute(add, kU64, {source.base, decoder.constant(source.offset, kU64)});
  Slot size = decoder.constant(bytes, kU32);
  Slot source_size = size;
  if (operands > 3 && decoder.is_predicate(decoder.operand(3))) {
    Handler unless = lanewise([](u32 size, bool is_ignored) { return is_ignored ? 0 : size; });
    source_size = decoder.compute(unless, kU32, {size, decoder.read(decoder.operand(3), kPredicate)});
  } else if (operands > 3) {
    source_size = decoder.read(decoder.operand(3), kU32);
  }
  emit_access(decoder, start_copy, {}, decoder.address(decoder.operand(0), Space::kShared), {start, size, source_size});
}

template <Space space>
void add_address_conversions(Table& table, const std::string& names) {
  table.add("cvta." + names + ".u64", [](u64 address) { return address + window_of(space); });
  table.add("cvta.to." + names + ".u64", [](u64 address) { return address - window_of(space); });
}

}  // namespace

void add_memory_instructions(Table& table) {
  table.add_family("ld", decode_load);
  table.add_family("ldu", decode_load);
  table.add_family("st", decode_store);
  table.add_family("atom", decode_atomic<true>);
  table.add_family("red", decode_atomic<false>);
  add_address_conversions<Space::kGlobal>(table, "{global,const}");
  add_address_conversions<Space::kShared>(table, "{shared,shared::cta}");
  add_address_conversions<Space::kLocal>(table, "local");
  add_address_conversions<Space::kParameter>(table, "param");
  table.add_decoder("cp.async.{ca,cg}.{shared,shared::cta}.global{,.L2::cache_hint}{,.L2::64B,.L2::128B,.L2::256B}",
                    decode_copy);
  table.add_decoder("cp.async.commit_group", [](Decoder& decoder) { decoder.emit(commit_copies, {}, {}); });
  table.add_decoder("cp.async.wait_group", [](Decoder& decoder) {
    decoder.emit(wait_for_copies, {}, {}).value = literal_bits(decoder.operand(0).text, kU32);
  });
  table.add_decoder("cp.async.wait_all", [](Decoder& decoder) {
    decoder.emit(commit_copies, {}, {});
    decoder.emit(wait_for_copies, {}, {});
  });
  // There is no cache to fill or to give a policy, and a prefetch of a bad address is not an error.
  table.add_decoder("prefetch{,.global,.local}.{L1,L2,L2::evict_last,L2::evict_normal}", [](Decoder&) {});
  table.add_decoder("createpolicy.fractional.L2::evict_{last,normal,first,unchanged}.b64", [](Decoder&) {});
}

}  // namespace sim::ptx
