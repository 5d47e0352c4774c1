#include "driver/run.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <mutex>
#include <sstream>
#include <unordered_map>

namespace sim {
namespace {

constexpr int kFaultStatus = 70;

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The file is an array of these, which simulator/counts.py reads.
struct Record {
  char name[120];
  s64 value;
};

class Counts {
 public:
  Counts() {
    std::string path = setting("GPU_SIM_RUN") + "/" + std::to_string(getpid()) + ".counts";
    int file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (file < 0 || ftruncate(file, kCapacity * sizeof(Record))) fail("the file " + path + " cannot be written");
    records_ = static_cast<Record*>(mmap(nullptr, kCapacity * sizeof(Record), PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
  }

  s64& operator[](const std::string& name) {
    auto [entry, is_new] = indices_.try_emplace(name, indices_.size());
    if (entry->second >= kCapacity) fail("there are too many different things to count");
    Record& record = records_[entry->second];
    if (is_new) name.copy(record.name, sizeof record.name - 1);
    return record.value;
  }

 private:
  static constexpr size_t kCapacity = 16384;
  Record* records_;
  std::unordered_map<std::string, size_t> indices_;
};

std::mutex counts_mutex;

// Like all of the driver's state, this is never destroyed, since XLA's threads may outlive the destructors.
Counts& counts() {
  static Counts& instance = *new Counts;
  return instance;
}

std::vector<Gpu> read_gpus() {
  std::vector<Gpu> gpus;
  std::istringstream lines(setting("GPU_SIM_GPUS"));
  Gpu gpu;
  while (lines >> gpu.capability >> gpu.memory_bytes >> gpu.multiprocessors >> gpu.threads_per_multiprocessor >>
         gpu.shared_bytes_per_block >> std::ws) {
    std::getline(lines, gpu.name);
    gpu.position = gpus.size();
    gpus.push_back(gpu);
  }
  return gpus;
}

// As in CUDA, the list ends at the first entry that names no GPU.
std::vector<Gpu> choose_visible_gpus() {
  if (!std::getenv("CUDA_VISIBLE_DEVICES")) return all_gpus();
  std::vector<Gpu> gpus;
  std::istringstream list(setting("CUDA_VISIBLE_DEVICES"));
  for (size_t position; list >> position && position < all_gpus().size(); list.ignore()) {
    gpus.push_back(all_gpus()[position]);
  }
  return gpus;
}

}  // namespace

const std::vector<Gpu>& all_gpus() {
  static const auto& gpus = *new std::vector(read_gpus());
  return gpus;
}

const std::vector<Gpu>& visible_gpus() {
  static const auto& gpus = *new std::vector(choose_visible_gpus());
  return gpus;
}

// The processes that the command starts are never dry, so that the checks in them can pass.
bool is_dry() {
  static const bool dry = setting("GPU_SIM_DRY_CHILD_OF") == std::to_string(getppid());
  return dry;
}

void count(const std::string& name, s64 amount) {
  std::lock_guard lock(counts_mutex);
  counts()[name] += amount;
}

void set_count(const std::string& name, s64 value) {
  std::lock_guard lock(counts_mutex);
  counts()[name] = value;
}

void fail(const std::string& reason) {
  std::ofstream(setting("GPU_SIM_RUN") + "/faults", std::ios::app) << reason << std::endl;
  std::cerr << "simulated GPU: " << reason << std::endl;
  _exit(kFaultStatus);
}

}  // namespace sim
