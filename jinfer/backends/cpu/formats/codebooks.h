// IQ1, IQ2 and IQ3, whose indices pick runs of four or eight values from a codebook.
//
// An entry has 16 bits: a field for each value. A format's `read` sorts a block into indices, two to a lane, signs and
// scales. That is long code, which every kernel calls; only what the formats have in common is unpacked in line.
#pragma once

#include "gguf_tables.h"
#include "group.h"

namespace jinfer {
namespace {

template <class Book>
struct Entries {
  static constexpr int kPairs = kGroup / 2 / Book::kRun;  // in a group
  U32 pairs[8][kPairs];  // indices, or their entries once those are looked up
  U32 signs[8];          // a bit for each column; in IQ1, bit 2 of each byte tells that its entry is shifted down
  U32 scales[8];         // in the lowest nibbles, one for each part
  F32 scale;
};

// Indices 2 * pair and the next. Their low bytes are in `low`, which holds four; their other kBits are in the low half
// of `high`, from bit `at` on.
template <int kBits = 0>
INLINE U32 index_pair(U32 low, int pair, U32 high = U32{}, int at = 0) {
  const int first = pair % 2 * 2;
  const U16 factors = U16(splat(256 >> at | 256 >> (at + kBits) << 16));
  const U32 tops = U32(U16(pick(high, 0, 1, 0, 1)) * factors) & ((1u << kBits) - 1) * 0x01000100u;
  return (pick(low, first, first, first + 1, first + 1) & 0x00ff00ff) | tops;
}

// Completes the seven signs in each byte with the eighth, which makes the count of negative values even.
INLINE U32 with_parity(U32 signs) {
  static constexpr ByteTable kParity([](int i) { return (i ^ i >> 1 ^ i >> 2 ^ i >> 3) << 7; });
  return signs | kParity[bits(signs ^ signs >> 4, 0, 4)];
}

// Reads a group's word of four times seven signs and a scale.
template <class Book>
INLINE void read_sign_word(U32 word, int g, Entries<Book>& out) {
  const U32 halves = (word & 0xffff) | (word << 2 & 0xffff0000u);
  out.signs[g] = with_parity((halves & 0x007f007f) | (halves << 1 & 0x7f007f00));
  out.scales[g] = word >> 28;
}

// IQ1's entries hold -1, 0 and 1, and are shifted up or down by an eighth. The others' hold magnitudes.
template <class Book>
constexpr bool kTernary = Book::kValues[0] < 0;
template <class Book>
constexpr int kLargest = kTernary<Book> ? 9 : Book::kValues[Book::kRun == 4 ? 7 : 2];

// A group's scale is the block's times an odd number, over kDivisor.
template <class Self, class Book, int kId, int kBytes, int kParts, int kDivisor>
struct CodebookFormat : QuantizedFormat<kId, 256, kBytes, 2 * kLargest<Book>, kLargest<Book>, kParts, false,
                                        Book::kRun / 2> {
  using CodebookFormat::QuantizedFormat::kPlanes;
  using CodebookFormat::QuantizedFormat::kZero;
  using Read = Entries<Book>;

  // Look-ups in registers are best done together, to share the table. Those by loads overlap with the arithmetic.
  static constexpr bool kEarly = Book::kSize <= kRegisterEntries;
  static INLINE U32 look_up(const U32& indices) { return look_up_halves<Book::kSize>(Book::kEntries, indices); }

  static __attribute__((noinline)) void gather(Block block, Read& __restrict out) {
    Self::read(block, out);
    if constexpr (kEarly) {
      ROLLED for (auto& pairs : out.pairs) UNROLL for (U32& pair : pairs) pair = look_up(pair);
    }
  }

  // Word `i` of a group's codes.
  static INLINE U32 codes(U32 pair, U32 signs, int i) {
    const int plane = i % kPlanes;
    const int column = column_of(4 * i, kPlanes);
    const int first = column / 8;
    const int last = column_of(4 * i + 3, kPlanes) / 8;
    signs = pick(signs, first, first, last, last);
    if constexpr (kTernary<Book>) {
      static constexpr ByteTable kCodes([](int n) { return kZero + 8 * Book::kValues[n & 3] + (n & 4 ? -1 : 1); });
      return kCodes[bits(pair, 2 * plane, 2) | signs];
    } else if constexpr (kPlanes == 2) {
      static constexpr ByteTable kCodes([](int n) { return kZero + Book::kValues[n & 7]; });
      return reflect(kCodes[bits(pair, 4 * plane, 4)], 2 * kZero, signs, 0x40100401u << plane);
    } else {
      static constexpr ByteTable kCodes[] = {ByteTable([](int n) { return kZero + Book::kValues[n & 3]; }),
                                             ByteTable([](int n) { return kZero + Book::kValues[n >> 2]; })};
      return reflect(kCodes[plane % 2][bits(pair, plane / 2 * 4, 4)], 2 * kZero, signs, 0x10011001u << plane);
    }
  }

  template <class Emit>
  static INLINE void unpack(Block block, const Emit& emit) {
    Read entries;
    gather(block, entries);
    const F32 scale = entries.scale * (float(Book::kUnit) / kDivisor);
    ROLLED for (int g = 0; g < 8; ++g) {
      typename CodebookFormat::Group group;
      UNROLL for (int part = 0; part < kParts; ++part) {
        const F32 steps = to_float(I32(entries.scales[g] & 15 << 4 * part));
        group.factors[part] = fma(steps, scale * (part ? 0.125f : 2.0f), scale);
      }
      UNROLL for (int p = 0; p < Read::kPairs; ++p) {
        const U32 pair = kEarly ? entries.pairs[g][p] : look_up(entries.pairs[g][p]);
        UNROLL for (int i = p * kPlanes; i < (p + 1) * kPlanes; ++i) group.codes[i] = codes(pair, entries.signs[g], i);
      }
      emit(g, group);
    }
  }
};

struct IQ3_XXS : CodebookFormat<IQ3_XXS, tables::IQ3_XXS, 18, 98, 1, 4> {
  static INLINE void read(Block block, Read& out) {
    out.scale = from_half(block.words(0)[0]);
    UNROLL for (int g = 0; g < 8; ++g) {
      const Words low = block.words(2 + g / 2 * 16);
      UNROLL for (int i = 0; i < 4; ++i) out.pairs[g][i] = index_pair(low[g % 2 * 2 + i / 2], i);
      read_sign_word(block.words(66 + g / 4 * 16)[g % 4], g, out);
    }
  }
};

struct IQ3_S : CodebookFormat<IQ3_S, tables::IQ3_S, 21, 110, 1, 1> {
  static INLINE void read(Block block, Read& out) {
    out.scale = from_half(block.words(0)[0]);
    const Words high = block.words(66);
    const U32 scales = block.words(94)[3];
    UNROLL for (int g = 0; g < 8; ++g) {
      const Words low = block.words(2 + g / 2 * 16);
      UNROLL for (int i = 0; i < 4; ++i) {
        out.pairs[g][i] = index_pair<1>(low[g % 2 * 2 + i / 2], i, high[g / 4] >> g % 4 * 8, 2 * i);
      }
      out.signs[g] = block.words(74 + g / 4 * 16)[g % 4];
      out.scales[g] = scales >> 4 * g;
    }
  }
};

struct IQ2_XXS : CodebookFormat<IQ2_XXS, tables::IQ2_XXS, 16, 66, 1, 8> {
  static INLINE void read(Block block, Read& out) {
    out.scale = from_half(block.words(0)[0]);
    UNROLL for (int g = 0; g < 8; ++g) {
      const Words words = block.words(2 + g / 2 * 16);
      UNROLL for (int i = 0; i < 2; ++i) out.pairs[g][i] = index_pair(words[g % 2 * 2], i);
      read_sign_word(words[g % 2 * 2 + 1], g, out);
    }
  }
};

struct IQ2_XS : CodebookFormat<IQ2_XS, tables::IQ2_XS, 17, 74, 2, 8> {
  static INLINE void read(Block block, Read& out) {
    out.scale = from_half(block.words(0)[0]);
    const Words tail = block.words(58);
    UNROLL for (int g = 0; g < 8; ++g) {
      const Words words = block.words(2 + g / 2 * 16);
      const U32 first = words[g % 2 * 2];
      const U32 second = words[g % 2 * 2 + 1];
      out.pairs[g][0] = first & 0x01ff01ff;
      out.pairs[g][1] = second & 0x01ff01ff;
      out.signs[g] = with_parity(pick((first >> 9 & 0x007f007f) | (second >> 1 & 0x7f007f00), 0, 2, 1, 3));
      out.scales[g] = tail[2 + g / 4] >> g % 4 * 8;
    }
  }
};

struct IQ2_S : CodebookFormat<IQ2_S, tables::IQ2_S, 22, 82, 2, 8> {
  static INLINE void read(Block block, Read& out) {
    out.scale = from_half(block.words(0)[0]);
    const Words tail = block.words(66);
    UNROLL for (int g = 0; g < 8; ++g) {
      const U32 low = block.words(2 + g / 4 * 16)[g % 4];
      UNROLL for (int i = 0; i < 2; ++i) out.pairs[g][i] = index_pair<2>(low, i, tail[g / 4] >> g % 4 * 8, 4 * i);
      out.signs[g] = block.words(34 + g / 4 * 16)[g % 4];
      out.scales[g] = tail[2 + g / 4] >> g % 4 * 8;
    }
  }
};

struct IQ1_S : CodebookFormat<IQ1_S, tables::IQ1_S, 19, 50, 1, 8> {
  static INLINE void read(Block block, Read& out) {
    out.scale = from_half(block.words(0)[0]);
    const Words rest = block.words(34);
    UNROLL for (int g = 0; g < 8; ++g) {
      const U32 low = block.words(2 + g / 4 * 16)[g % 4];
      const U32 word = rest[g / 2] >> g % 2 * 16;
      UNROLL for (int i = 0; i < 2; ++i) out.pairs[g][i] = index_pair<3>(low, i, word >> 6 * i);
      out.signs[g] = bits(pick(word, 1, 1, 1, 1), 7, 1, 2);
      out.scales[g] = word >> 12 & 7;
    }
  }
};

struct IQ1_M : CodebookFormat<IQ1_M, tables::IQ1_S, 29, 56, 2, 8> {
  static INLINE void read(Block block, Read& out) {
    const Words high = block.words(32);
    const Words tail = block.words(40);
    // The block's scale is the top nibbles of the last four 16-bit words.
    const U32 spread = (tail[2] >> 12 & 0x000f000f) | (tail[3] >> 4 & 0x0f000f00);
    out.scale = from_half(spread | spread >> 12);
    UNROLL for (int g = 0; g < 8; ++g) {
      const U32 low = block.words(g / 4 * 16)[g % 4];
      const U32 word = high[g / 2] >> g % 2 * 16;
      const U32 nibbles = pick(word, 0, 0, 1, 1);
      const U32 shifts = (nibbles >> 1 & 0x00040004) | (nibbles >> 5 & 0x04000400);
      const U32 scales = tail[2 + g / 4] >> (g / 2 % 2 * 16 + g % 2 * 6);
      UNROLL for (int i = 0; i < 2; ++i) out.pairs[g][i] = index_pair<4>(low, i, word >> 8 * i) & 0x07ff07ff;
      out.signs[g] = shifts;
      out.scales[g] = (scales & 0x07) | (scales << 1 & 0x70);
    }
  }
};

}  // namespace
}  // namespace jinfer
