// What a format unpacks to: groups of 32 columns, as floats or as byte codes with scales.
#pragma once

#include "block.h"

namespace jinfer {
namespace {

// A coding is all that the arithmetic knows of a format, so formats with the same one share their register tiles.
struct FloatCoding {
  static constexpr bool kQuantized = false;
  struct Group {
    F32 values[kGroup];
  };
};

// The codes are multiplied in runs of kRun words. With kStarts, each run starts from minus a centre times the sum of
// its inputs. That centre is the format's zero, or else kCentre, which the mins then make up for.
template <bool kSigned_, int kRun_, bool kStarts_, int kParts_, bool kMins_, int kCentre_>
struct ByteCoding {
  static constexpr int kRun = kRun_;
  static constexpr int kRuns = kGroup / 4 / kRun;
  static constexpr int kParts = kParts_;
  static constexpr int kCentre = kCentre_;
  static constexpr bool kQuantized = true;
  static constexpr bool kSigned = kSigned_;
  static constexpr bool kStarts = kStarts_;
  static constexpr bool kMins = kMins_;
  struct Group {
    U32 codes[kGroup / 4];
    F32 factors[kParts * (1 + kMins)];  // the scales, then the mins
  };
};

// The column of a group's code `i`. When a word holds `planes` fields in each byte, in the order of the columns, masks
// take it apart into that many words of codes. These stay in that order, and the activations are arranged to match.
constexpr int column_of(int i, int planes) { return i / (4 * planes) * 4 * planes + i % 4 * planes + i / 4 % planes; }

template <int kId_, int kBytes_>
struct FloatFormat {
  static constexpr int kId = kId_;
  static constexpr int kValues = kGroup;
  static constexpr int kBytes = kBytes_;
  static constexpr int kZero = 0;
  static constexpr int kPlanes = 1;
  using Coding = FloatCoding;
  using Group = Coding::Group;
};

// A weight is scale * (code - kZero) - min. Codes are bytes up to kMaxCode, or signed bytes if that is 0. A group has
// kParts scales, and as many mins or none.
template <int kId_, int kValues_, int kBytes_, int kMaxCode, int kZero_, int kParts = 1, bool kMins = false,
          int kPlanes_ = 1>
struct QuantizedFormat {
  static constexpr bool kShifted = kMaxCode == 0 && !kSignedCodes;
  static constexpr int kId = kId_;
  static constexpr int kValues = kValues_;
  static constexpr int kBytes = kBytes_;
  static constexpr int kPlanes = kPlanes_;
  static constexpr int kZero = kShifted ? 128 : kZero_;
  static_assert(!(kMins && kZero) && 4 * kPlanes * kParts <= kGroup);
  static constexpr int kSteps = kGroup / 4 / kParts;
  static constexpr int kCentre = kMins && run_steps(kMaxCode) < kSteps ? (kMaxCode + 1) / 2 : 0;
  static constexpr int kRun = min(kSteps, run_steps(max(kZero + kCentre, kMaxCode - kZero - kCentre)));
  using Coding = ByteCoding<kMaxCode == 0 && kSignedCodes, kRun, kZero + kCentre != 0, kParts, kMins, kCentre>;
  using Group = typename Coding::Group;
};

}  // namespace
}  // namespace jinfer
