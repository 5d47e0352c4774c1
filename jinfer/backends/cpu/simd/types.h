// Vector types of JINFER_LANES 32-bit lanes. Arithmetic on them is the compiler's; a level's header adds:
//   fma(a, b, c)              a * b + c
//   load_quads(p, step, out)  16 bytes from each of p, p + step, ..., side by side; then the next 16, if `out` has two
//   zip_low32 ... zip_high64  interleaving within each 16 bytes
//   shuffle_bytes(t, i)       for each byte of i, which is under 16, that byte of the same 16 bytes of t
//   kFastShuffles             whether that is one instruction
//   reflect(c, sum, f, m)     sum - c in the bytes where f has m's one bit set, elsewhere c; 0 <= c <= sum < 128
//   look_up_halves<n>(t, i)   for each 16 bits of i, that entry of t, which has n entries and a spare one
//   kRegisterEntries          the largest n for which that works in registers, rather than by a load for each entry
//   from_half(u)              the F16 in the low bits of each lane
//   from_halves(u, low, high) both F16 numbers of each lane
//   load_halves(p)            consecutive F16 numbers
//   store_halves(p, f)        the reverse, rounding to even
//   Dot<kSigned>              sums of byte products, four to a lane at each step, from a start
//   start_of(low, high)       the start that adds `low` to the first two products of a step, and `high` to the others
//   run_steps(largest)        how many steps a Dot takes, if its start centres its codes to within `largest` of zero
//   kSignedCodes              whether Dot takes signed codes
//   kPassTokens               the most tokens that a matmul takes while it unpacks; each count costs build time
//   kTilePanels, kTileTokens  the matmul's register tile
//   kAccumulators             the vectors that attention's register tile may take
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")

namespace jinfer {
namespace {

template <class T, int kCount>
struct Vector {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

constexpr int kLanes = JINFER_LANES;
using F32 = Vector<float, kLanes>::Type;
using I32 = Vector<int32_t, kLanes>::Type;
using U32 = Vector<uint32_t, kLanes>::Type;
using I16 = Vector<int16_t, 2 * kLanes>::Type;
using U16 = Vector<uint16_t, 2 * kLanes>::Type;
using U8 = Vector<uint8_t, 4 * kLanes>::Type;
using Halves = Vector<uint16_t, kLanes>::Type;

template <class V>
INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

INLINE F32 splat(float value) { return value - F32{}; }
INLINE I32 splat(int32_t value) { return value + I32{}; }
INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

}  // namespace
}  // namespace jinfer
