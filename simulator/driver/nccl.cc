// A stand-in for NCCL, among the GPUs of one process. XLA drives each GPU from a thread of its own, and those
// threads meet at each collective.
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "driver/driver.h"

using namespace sim;

namespace {

// These are the values in nccl.h.
constexpr int kSuccess = 0;
constexpr int kInvalidUsage = 5;
constexpr int kSum = 0;
enum DataType { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64, kBFloat16 };
constexpr u64 kElementBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct UniqueId {
  pid_t process;
  int number;
  char unused[120];
};

struct Group {
  explicit Group(int size) : inputs(size), meeting(size) {}

  std::vector<std::vector<u8>> inputs;  // of the current collective, by rank
  std::barrier<> meeting;
};

struct Communicator {
  std::shared_ptr<Group> group;
  int rank;
};

using Inputs = std::vector<std::vector<u8>>;

// Every rank hands in its input, and then computes its own output from all of them.
int submit_collective(const Communicator& member, CUstream stream, const char* name, const void* input, u64 bytes,
                      std::function<void(const Inputs&)> combine) {
  auto run = [=] {
    Group& group = *member.group;
    checked_allocation(u64(input), bytes);
    group.inputs[member.rank].assign(static_cast<const u8*>(input), static_cast<const u8*>(input) + bytes);
    group.meeting.arrive_and_wait();
    for (const std::vector<u8>& other : group.inputs) {
      if (other.size() != bytes) fail("the GPUs of a collective disagree on its size");
    }
    combine(group.inputs);
    if (member.rank == 0) {
      count(name);
      count("bytes_in_collectives", bytes);
    }
    group.meeting.arrive_and_wait();
  };
  submit(stream, {CU_GRAPH_NODE_TYPE_KERNEL, run});
  return kSuccess;
}

template <class T>
void sum(const Inputs& inputs, void* output) {
  checked_allocation(u64(output), inputs[0].size());
  std::memcpy(output, inputs[0].data(), inputs[0].size());
  for (size_t rank = 1; rank < inputs.size(); ++rank) {
    const T* terms = reinterpret_cast<const T*>(inputs[rank].data());
    for (size_t i = 0; i < inputs[0].size() / sizeof(T); ++i) static_cast<T*>(output)[i] += terms[i];
  }
}

u64 bytes_of(size_t elements, int type) {
  if (size_t(type) >= std::size(kElementBytes)) fail("NCCL's type " + std::to_string(type) + " is not known");
  return elements * kElementBytes[type];
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
  *version = 23000;
  return kSuccess;
}

int ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> issued;
  *id = {getpid(), issued++};
  return kSuccess;
}

int ncclCommInitRankConfig(void** communicator, int size, UniqueId id, int rank, void*) {
  static std::mutex mutex;
  static auto& groups = *new std::map<int, std::shared_ptr<Group>>;
  if (id.process != getpid()) fail("collectives between processes are not simulated");
  std::lock_guard lock(mutex);
  if (!groups.contains(id.number)) groups[id.number] = std::make_shared<Group>(size);
  *communicator = new Communicator{groups[id.number], rank};
  return kSuccess;
}

int ncclCommDestroy(void* communicator) {
  delete static_cast<Communicator*>(communicator);
  return kSuccess;
}

int ncclCommCount(const void* communicator, int* size) {
  *size = static_cast<const Communicator*>(communicator)->group->inputs.size();
  return kSuccess;
}

int ncclCommUserRank(const void* communicator, int* rank) {
  *rank = static_cast<const Communicator*>(communicator)->rank;
  return kSuccess;
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = kSuccess;
  return kSuccess;
}

// XLA asks whether kernels can call NCCL themselves, and does without if it gets no answer.
int ncclCommQueryProperties(void*, void*) { return kInvalidUsage; }

const char* ncclGetErrorString(int) { return "invalid usage"; }
const char* ncclGetLastError(void*) { return ""; }

// All ranks issue the collectives of a group call in the same order, so each can be done at once.
int ncclGroupStart() { return kSuccess; }
int ncclGroupEnd() { return kSuccess; }

int ncclAllReduce(const void* input, void* output, size_t elements, int type, int operation, void* communicator,
                  CUstream stream) {
  bool is_integer = type == kInt32 || type == kUint32;
  if (operation != kSum || !(is_integer || type == kFloat32)) fail("only an all-reduce of 32-bit sums is simulated");
  auto combine = [=](const Inputs& inputs) { is_integer ? sum<u32>(inputs, output) : sum<float>(inputs, output); };
  const auto& member = *static_cast<Communicator*>(communicator);
  return submit_collective(member, stream, "all_reduces", input, bytes_of(elements, type), combine);
}

int ncclAllGather(const void* input, void* output, size_t elements, int type, void* communicator, CUstream stream) {
  u64 bytes = bytes_of(elements, type);
  auto combine = [=](const Inputs& inputs) {
    checked_allocation(u64(output), inputs.size() * bytes);
    for (size_t rank = 0; rank < inputs.size(); ++rank) {
      std::memcpy(static_cast<u8*>(output) + rank * bytes, inputs[rank].data(), bytes);
    }
  };
  return submit_collective(*static_cast<Communicator*>(communicator), stream, "all_gathers", input, bytes, combine);
}

}  // extern "C"
