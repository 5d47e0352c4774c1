// The tensor cores' instructions. A matrix is spread over the registers of a whole warp, in which lane 4g + t has
// parts of row g (or, for B, of column g), as the ISA's "Matrix Fragments" sections lay down.
#include "ptx/numbers.h"
#include "ptx/table.h"

namespace sim::ptx {
namespace {

void require_whole_warp(u32 lanes) {
  if (lanes != kAllLanes) throw Fault("a matrix instruction needs all 32 lanes");
}

// An element type says how an element is stored, and reads one as the type of the sums.
template <class Format>
struct Halves {
  using Bits = u16;
  using Sum = float;
  static float value(u16 bits) { return Format::widen(bits); }
};

template <class Byte>
struct Bytes {
  using Bits = Byte;
  using Sum = s32;
  static s32 value(Byte bits) { return bits; }
};

// D [M, 8] = A [M, K] B [K, 8] + C. The ISA leaves the order and the rounding of the sums open.
template <u32 M, u32 K, class A, class B>
struct Product {
  using Sum = typename A::Sum;
  static constexpr u32 kCount = 4 / sizeof(typename A::Bits);  // of elements in a register
  static constexpr u32 kRun = 4 * kCount;  // the values of k in one register of four neighbouring lanes
  static constexpr u32 kRegistersOfA = M / 8 * K / kRun;
  static constexpr u32 kRegistersOfB = K / kRun;
  static constexpr u32 kRegistersOfC = M / 4;

  // Unpacks one register into 8 runs of k, one for each g.
  template <class Element>
  static void unpack(const u32* __restrict words, Sum* __restrict runs) {
    typename Element::Bits elements[kLanes * kCount];
    std::memcpy(elements, words, sizeof elements);
    for (u32 i = 0; i < kLanes * kCount; ++i) runs[i] = Element::value(elements[i]);
  }

  [[gnu::flatten]] static void run(const Step& step, Warp& warp, u32 lanes) {
    require_whole_warp(lanes);
    const Slot* slots_of_a = &step.slots[kRegistersOfC];
    const Slot* slots_of_b = slots_of_a + kRegistersOfA;
    const Slot* slots_of_c = slots_of_b + kRegistersOfB;

    // A's registers go down the rows first, eight at a time, and then along k.
    Sum a[K / kRun][M][kRun];
    for (u32 r = 0; r < kRegistersOfA; ++r) unpack<A>(warp.lanes_of(slots_of_a[r]), a[r / (M / 8)][r % (M / 8) * 8]);
    using Row [[gnu::vector_size(8 * sizeof(Sum))]] = Sum;
    Row b[K];
    for (u32 r = 0; r < kRegistersOfB; ++r) {
      Sum columns[8][kRun];
      unpack<B>(warp.lanes_of(slots_of_b[r]), columns[0]);
      for (u32 k = 0; k < kRun; ++k) {
#pragma GCC unroll 8
        for (u32 n = 0; n < 8; ++n) b[r * kRun + k][n] = columns[n][k];
      }
    }

    Row rows[M] = {};
    for (u32 k = 0; k < K; ++k) {
#pragma GCC unroll 16
      for (u32 m = 0; m < M; ++m) rows[m] += a[k / kRun][m][k % kRun] * b[k];
    }

    // Lane 4g + t has columns 2t and 2t + 1 of row g, and then those of row g + 8.
    Sum sums[M / 8][kLanes][2];
    std::memcpy(sums, rows, sizeof sums);
    u32 d[kRegistersOfC][kLanes];
    for (u32 r = 0; r < kRegistersOfC; ++r) {
      const u32* c = warp.lanes_of(slots_of_c[r]);
      for (u32 lane = 0; lane < kLanes; ++lane)
        d[r][lane] = to_bits(sums[r / 2][lane][r % 2] + from_bits<Sum>(c[lane]));
    }
    for (u32 r = 0; r < kRegistersOfC; ++r) warp.write(step.slots[r], d[r], lanes);
  }

  static void decode(Decoder& decoder) {
    decoder.expect_operands(4);
    const u32 counts[] = {kRegistersOfC, kRegistersOfA, kRegistersOfB, kRegistersOfC};
    std::vector<Slot> outputs;
    std::vector<Slot> inputs;
    for (u32 i = 0; i < 4; ++i) {
      std::vector<Operand> members = decoder.operand(i).members();
      if (members.size() != counts[i]) throw Fault("a fragment has the wrong number of registers");
      for (const Operand& member : members) {
        if (i == 0) {
          outputs.push_back(decoder.write(member, kU32));
        } else {
          inputs.push_back(decoder.read(member, i == 3 ? type_of<Sum>() : kU32));
        }
      }
    }
    inputs.push_back(decoder.constant(kAllLanes, kU32));
    decoder.emit(run, outputs, inputs).flow = Flow::kCollective;
  }
};

template <u32 M, u32 K, class A, class B = A>
void add_product(Table& table, const std::string& types) {
  std::string shape = "m" + std::to_string(M) + "n8k" + std::to_string(K);
  table.add_decoder("mma.sync.aligned." + shape + ".row.col." + types, Product<M, K, A, B>::decode);
}

template <u32 M, u32 K>
void add_integer_products(Table& table) {
  add_product<M, K, Bytes<s8>, Bytes<s8>>(table, "s32.s8.s8.s32");
  add_product<M, K, Bytes<s8>, Bytes<u8>>(table, "s32.s8.u8.s32");
  add_product<M, K, Bytes<u8>, Bytes<s8>>(table, "s32.u8.s8.s32");
  add_product<M, K, Bytes<u8>, Bytes<u8>>(table, "s32.u8.u8.s32");
}

// Loads 8 x 8 matrices of 16-bit elements. Lane 8i + r has the address of row r of matrix i.
template <bool transposed>
void load_matrices(const Step& step, Warp& warp, u32 lanes) {
  require_whole_warp(lanes);
  Pointers rows;
  locate(warp, step.space, step.slots[step.outputs], step.value, 16, kAllLanes >> (kLanes - 8 * step.outputs), rows);
  for (u32 matrix = 0; matrix < step.outputs; ++matrix) {
    u16 elements[8][8];
    for (u32 row = 0; row < 8; ++row) std::memcpy(elements[row], rows[8 * matrix + row], 16);
    if (transposed) {
      for (u32 row = 0; row < 8; ++row) {
        for (u32 column = 0; column < row; ++column) std::swap(elements[row][column], elements[column][row]);
      }
    }
    std::memcpy(warp.lanes_of(step.slots[matrix]), elements, sizeof elements);
  }
}

void decode_load_matrices(Decoder& decoder) {
  decoder.expect_operands(2);
  bool is_shared = decoder.has("shared") || decoder.has("shared::cta");
  Address address = decoder.address(decoder.operand(1), is_shared ? Space::kShared : Space::kGeneric);
  std::vector<Slot> outputs;
  for (const Operand& member : decoder.operand(0).members()) outputs.push_back(decoder.write(member, kU32));
  if (!decoder.has("x" + std::to_string(outputs.size()))) throw Fault("each matrix needs one register");
  Handler run = decoder.has("trans") ? load_matrices<true> : load_matrices<false>;
  Step& step = decoder.emit(run, outputs, {address.base, decoder.constant(kAllLanes, kU32)});
  step.flow = Flow::kCollective;
  step.space = address.space;
  step.value = address.offset;
}

}  // namespace

void add_matrix_instructions(Table& table) {
  add_product<16, 8, Halves<Float16>>(table, "f32.f16.f16.f32");
  add_product<16, 16, Halves<Float16>>(table, "f32.f16.f16.f32");
  add_product<16, 8, Halves<BFloat16>>(table, "f32.bf16.bf16.f32");
  add_product<16, 16, Halves<BFloat16>>(table, "f32.bf16.bf16.f32");
  add_integer_products<8, 16>(table);
  add_integer_products<16, 16>(table);
  add_integer_products<16, 32>(table);
  table.add_decoder("ldmatrix.sync.aligned.m8n8.{x1,x2,x4}{,.trans}{,.shared,.shared::cta}.b16", decode_load_matrices);
  table.add_decoder("ldmatrix.sync.aligned.{x1,x2,x4}{,.trans}.m8n8{,.shared,.shared::cta}.b16", decode_load_matrices);
}

}  // namespace sim::ptx
