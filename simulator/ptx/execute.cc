// Runs a kernel: its blocks in turn, a block's warps from barrier to barrier, and a warp's lanes together.
#include <algorithm>
#include <cfenv>

#include "ptx/warp.h"

namespace sim::ptx {
namespace {

// Removes the earliest path that can go on, merged with all others at its step. Taking the earliest first lets
// lanes that have diverged meet again.
Path take_next_path(Warp& warp) {
  Path next{~0u, 0};
  for (const Path& path : warp.paths) {
    if (!path.is_waiting) next.step = std::min(next.step, path.step);
  }
  std::erase_if(warp.paths, [&](const Path& path) {
    if (path.step == next.step) next.lanes |= path.lanes;
    return path.step == next.step;
  });
  return next;
}

// The lanes that must be at a collective step before it can run.
u32 lanes_needed(const Step& step, const Warp& warp, u32 lanes) {
  if (step.flow == Flow::kBarrier) return warp.live_lanes;
  const u32* members = warp.lanes_of(step.slots[step.slot_count - 1]);
  u32 needed = 0;
  u32 left_out = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) {
    needed |= members[lane] & -(lanes >> lane & 1);
    left_out |= ~members[lane] & (1u << lane);
  }
  if (left_out & lanes) throw Fault("a lane is not in its own member mask");
  return needed & warp.live_lanes;
}

class Execution {
 public:
  Execution(const Program& program, const Launch& launch) : program_(program), launch_(launch) {
    threads_ = launch.block[0] * launch.block[1] * launch.block[2];
    warps_.resize(round_up(threads_, kLanes) / kLanes);
    block_.launch = &launch;
    block_.shared.resize(program.shared_bytes + launch.dynamic_shared_bytes);
    // Without barriers each warp ends before the next begins, so all can use the same registers.
    size_t copies = program.has_barriers ? warps_.size() : 1;
    size_t bytes = round_up(program.register_bytes + kLanes * program.local_bytes, sizeof(CacheLine));
    storage_.resize(copies * bytes / sizeof(CacheLine));
    std::memset(storage_.data(), kUnwritten, copies * bytes);
    for (u32 index = 0; index < warps_.size(); ++index) {
      Warp& warp = warps_[index];
      warp.block = &block_;
      warp.index = index;
      warp.registers = reinterpret_cast<u8*>(storage_.data()) + index % copies * bytes;
      warp.local = warp.registers + program.register_bytes;
      warp.local_bytes = program.local_bytes;
      if (index < copies) write_constants(warp);
    }
  }

  // The blocks run backwards, so that a kernel that counts on their natural order goes wrong.
  void run() {
    const Dim3& grid = launch_.grid;
    for (u64 index = u64(grid[0]) * grid[1] * grid[2]; index-- > 0;) {
      block_index_ = {u32(index % grid[0]), u32(index / grid[0] % grid[1]), u32(index / grid[0] / grid[1])};
      try {
        run_block();
      } catch (const Fault& fault) {
        throw Fault("in the kernel " + program_.name + ", block " + std::to_string(index) + ", warp " +
                    std::to_string(current_warp_) + ", line " + std::to_string(current_step_->line) +
                    " of the PTX: " + fault.what());
      }
    }
  }

 private:
  struct alignas(64) CacheLine {
    u8 bytes[64];
  };

  void write_constants(Warp& warp) {
    for (const Constant& constant : program_.constants) {
      if (constant.is_wide) {
        std::fill_n(warp.lanes_of<u64>(constant.slot), kLanes, constant.bits);
      } else {
        std::fill_n(warp.lanes_of<u32>(constant.slot), kLanes, u32(constant.bits));
      }
    }
  }

  void start(Warp& warp) {
    u32 lanes = std::min(kLanes, threads_ - warp.index * kLanes);
    warp.live_lanes = kAllLanes >> (kLanes - lanes);
    warp.paths = {{0, warp.live_lanes}};
    warp.pending_copies.clear();
    ThreadPlace place{launch_.grid, launch_.block, block_index_, program_.shared_bytes, 0};
    for (const SpecialRegister& special : program_.special_registers) {
      for (u32 lane = 0; lane < kLanes; ++lane) {
        place.thread = warp.index * kLanes + lane;
        warp.lanes_of(special.slot)[lane] = special.value(place);
      }
    }
  }

  void run_block() {
    std::ranges::fill(block_.shared, kUnwritten);
    for (Warp& warp : warps_) {
      start(warp);
      advance(warp);
    }
    while (release_barrier()) {
      for (Warp& warp : warps_) advance(warp);
    }
  }

  // Lets the warps at one complete barrier go on. Returns false if all warps have ended.
  bool release_barrier() {
    u32 live_warps = std::ranges::count_if(warps_, [](const Warp& warp) { return warp.live_lanes != 0; });
    if (live_warps == 0) return false;
    for (const Warp& waiting : warps_) {
      if (!waiting.barrier) continue;
      u32 number = barrier_operand(waiting, 0);
      u32 threads = barrier_operand(waiting, 1);
      auto is_there = [&](const Warp& warp) { return warp.barrier && barrier_operand(warp, 0) == number; };
      if (std::ranges::count_if(warps_, is_there) < (threads ? threads / kLanes : live_warps)) continue;
      for (Warp& warp : warps_) {
        if (is_there(warp)) warp.barrier = nullptr;
      }
      return true;
    }
    throw Fault("the warps wait at barriers that the others never reach");
  }

  static u32 barrier_operand(const Warp& warp, u32 index) {
    return warp.lanes_of(warp.barrier->slots[index])[std::countr_zero(warp.live_lanes)];
  }

  // Runs a warp until it ends or reaches a barrier.
  void advance(Warp& warp) {
    current_warp_ = warp.index;
    while (warp.live_lanes && !warp.barrier) {
      Path path = take_next_path(warp);
      if (!path.lanes) throw Fault("some lanes wait for others that never reach this instruction");
      follow(warp, path);
    }
  }

  // Runs a path until it branches, waits, or meets another path.
  void follow(Warp& warp, Path path) {
    u32 meeting = ~0u;
    for (const Path& other : warp.paths) {
      if (other.step > path.step) meeting = std::min(meeting, other.step);
    }
    for (; path.step != meeting; ++path.step) {
      const Step& step = program_.steps[path.step];
      current_step_ = &step;
      u32 lanes = path.lanes;
      if (step.guard != kNoSlot) {
        u32 holds = warp.lanes_where(step.guard);
        lanes &= step.guard_is_negated ? ~holds : holds;
        if (!lanes) continue;
      }
      if (step.flow == Flow::kNext || (step.flow == Flow::kCollective && !(lanes_needed(step, warp, lanes) & ~lanes))) {
        step.run(step, warp, lanes);
      } else {
        if (lanes != path.lanes) warp.paths.push_back({path.step + 1, path.lanes & ~lanes});
        divert(warp, step, {path.step, lanes});
        return;
      }
    }
    warp.paths.push_back(path);
  }

  // Handles the lanes that do not simply go on to the next step.
  static void divert(Warp& warp, const Step& step, Path path) {
    if (step.flow == Flow::kBranch) {
      warp.paths.push_back({u32(step.value), path.lanes});
    } else if (step.flow == Flow::kExit) {
      warp.live_lanes &= ~path.lanes;
      for (Path& other : warp.paths) other.is_waiting = false;
    } else if (lanes_needed(step, warp, path.lanes) & ~path.lanes) {
      warp.paths.push_back({path.step, path.lanes, true});
    } else {
      warp.barrier = &step;
      warp.paths.push_back({path.step + 1, path.lanes});
    }
  }

  const Program& program_;
  const Launch& launch_;
  u32 threads_;
  Block block_;
  Dim3 block_index_{};
  std::vector<Warp> warps_;
  std::vector<CacheLine> storage_;
  u32 current_warp_ = 0;
  const Step* current_step_ = nullptr;
};

// XLA's threads flush subnormal numbers to zero, which a GPU does only when an instruction says so.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

void execute(const Program& program, const Launch& launch) {
  DefaultFloatEnvironment environment;
  Execution(program, launch).run();
}

}  // namespace sim::ptx
