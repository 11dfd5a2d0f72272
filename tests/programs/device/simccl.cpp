// A process group for the test device that behaves as NCCL's does. It moves no values.
//
// Each rule names the place in torch's source, under torch/csrc/distributed/c10d, that it follows.
// With torch's hook (2.15 and later) it is like `nccl2`. Otherwise it is like the older backend,
// and keeps a flight record by that one's rules.
#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <torch/csrc/utils/pybind.h>

#include <deque>
#include <sstream>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "meeting.h"

namespace {

using c10::ivalue::Future;
using Tensors = std::vector<at::Tensor>;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMostRanks = 4, kMostCalls = 1 << 14;

std::atomic<int64_t> kernel_time{2'000'000};
std::atomic<bool> is_like_nccl2, keeps_a_record, queries_block;

c10::impl::VirtualGuardImpl device() { return c10::impl::VirtualGuardImpl(kType); }
c10::Stream current_stream() { return device().getStream(device().getDevice()); }

// ---- The flight record, by the rules of FlightRecorderDetail.hpp

struct Counts {
  std::string name, ranks;
  int64_t enqueued = -1, completed = -1;
};

struct Entry {
  Counts* group;
  uint64_t collective_number, p2p_number;
  std::string name;
  int64_t size;
  bool is_p2p;
  std::shared_ptr<c10::Event> end;  // none for a call in a batch
  bool is_retired = false;
  c10::intrusive_ptr<Future> result;
};

std::mutex& mutex = *new std::mutex;
auto& record = *new std::deque<std::shared_ptr<Entry>>;
auto& unfinished = *new std::vector<std::shared_ptr<Entry>>;
auto& groups = *new std::deque<Counts>;

// ProcessGroupNCCL.cpp, Watchdog::runLoop(): a thread polls each end event, and retires its entry.
void watch() {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    std::vector<std::shared_ptr<Entry>> done;
    {
      std::lock_guard lock(mutex);
      std::erase_if(unfinished, [&](const auto& entry) {
        if (!entry->end->query()) return false;
        entry->is_retired = true;
        entry->group->completed = entry->is_p2p ? entry->p2p_number : entry->collective_number;
        done.push_back(entry);
        return true;
      });
    }
    // hooks/FlightRecorderHook.hpp: the hook retires its own entry when this future completes.
    for (const auto& entry : done) entry->result->markCompleted(uint8_t(c10d::WorkResult::SUCCESS));
  }
}

}  // namespace

// dump_entries(): the event of each open entry is queried, which may block on a sick device.
namespace c10d {
std::string dump_nccl_trace_json(bool with_entries, bool only_active) {
  std::ostringstream configs, counts, entries;
  std::unique_lock lock(mutex);
  const auto copy = record;
  for (size_t i = 0; keeps_a_record && i < groups.size(); ++i) {
    const char* comma = i ? "," : "";
    configs << comma << '"' << groups[i].name << R"(":{"ranks":")" << groups[i].ranks << R"("})";
    counts << comma << '"' << i << R"(":{"last_enqueued_collective":")" << groups[i].enqueued
           << R"(","last_completed_collective":")" << groups[i].completed << R"("})";
  }
  lock.unlock();
  for (const auto& entry : with_entries ? copy : decltype(copy){}) {
    if (entry->end && !entry->is_retired) {
      if (PyGILState_Check()) close(creat("queried-with-gil", 0600));
      while (queries_block) std::this_thread::sleep_for(std::chrono::seconds(1));
    }
    const bool is_completed = entry->is_retired || (entry->end && entry->end->query());
    if (is_completed && only_active) continue;  // dump_json()
    entries << (entries.tellp() ? "," : "") << std::boolalpha << R"({"process_group":[")"
            << entry->group->name << R"(",""],"collective_seq_id":)" << entry->collective_number
            << R"(,"p2p_seq_id":)" << entry->p2p_number << R"(,"profiling_name":")" << entry->name
            << R"(","input_sizes":[[)" << entry->size << R"(]],"is_p2p":)" << entry->is_p2p
            << R"(,"time_created_ns":1,"retired":)" << entry->is_retired << R"(,"state":")"
            << (is_completed ? "completed" : "scheduled") << R"("})";
  }
  return R"({"pg_config":{)" + configs.str() + R"(},"pg_status":{)" + counts.str() +
         R"(},"entries":[)" + entries.str() + "]}";
}
}  // namespace c10d

namespace {

struct Work : c10d::Work {
  std::shared_ptr<Entry> entry;
  c10::intrusive_ptr<Future> future;
  Tensors outputs;

  // Work.cpp: given a title, the constructor opens the call's range.
  Work(int rank, c10d::OpType type, const char* title) : c10d::Work(rank, type, title) {}
  void end_range() {
    if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
  }

  // ProcessGroupNCCL.cpp, WorkNCCL::wait(): the current stream waits, and the host does not.
  bool wait(std::chrono::milliseconds) override {
    if (entry->end) entry->end->block(current_stream());
    return true;
  }
  bool isCompleted() override { return !entry->end || entry->end->query(); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<Future> getFuture() override { return future; }
  c10::intrusive_ptr<Future> getFutureResult() override { return entry->result; }
  virtual bool hasFutureResult() const { return true; }  // which torch asks from 2.16
};

// hooks/FlightRecorderHook.cpp, onPost(): nccl2 answers a call in a batch with a work that has no
// result, and the hook retires its entry at once.
struct PartOfABatch : c10d::Work {
  bool wait(std::chrono::milliseconds) override { return true; }
  bool isCompleted() override { return true; }
};

class Group : public c10d::Backend {
 public:
  Group(int rank, int size, const std::string& name, const std::string& ranks)
      : Backend(rank, size), stream_(device().getNewStream(device().getDevice(), 0)) {
    const size_t bytes = 8 * kMostCalls * (kMostRanks + 2 * kMostRanks * kMostRanks);
    const int file = open(("arrivals-" + name).c_str(), O_RDWR | O_CREAT, 0600);
    TORCH_CHECK(size <= kMostRanks && !ftruncate(file, bytes));
    shared_ = static_cast<std::atomic<int64_t>*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    static std::once_flag started;
    std::call_once(started, [] { std::thread(watch).detach(); });
    std::lock_guard lock(mutex);
    counts_ = &groups.emplace_back(Counts{name, ranks});
  }

  const std::string getBackendName() const override { return "simccl"; }
  bool supportsCoalescing() const override { return true; }

  using Result = c10::intrusive_ptr<c10d::Work>;
  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective("simccl:all_reduce", tensors, options.asyncOp);
  }
  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective("simccl:broadcast", tensors, options.asyncOp);
  }
  Result allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    for (auto& output : outputs[0]) output.copy_(inputs[0]);
    return collective("simccl:all_gather", outputs[0], options.asyncOp);
  }
  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    output.view({size_, -1}).copy_(input.clone().view({1, -1}));
    return collective("simccl:_all_gather_base", {output}, options.asyncOp);
  }
  Result _reduce_scatter_base(at::Tensor& output, at::Tensor&,
                              const c10d::ReduceScatterOptions& options) override {
    return collective("simccl:_reduce_scatter_base", {output.zero_()}, options.asyncOp);
  }
  Result send(Tensors& tensors, int peer, int) override { return transfer(rank_, peer, tensors); }
  Result recv(Tensors& tensors, int peer, int) override { return transfer(peer, rank_, tensors); }

  void startCoalescing() override {
    batch_.emplace();
    ++p2p_number_;  // pointToPoint(): once for the whole batch
  }

  // endCoalescing(): one kernel and one more entry stand for the batch. Its range is never ended.
  Result endCoalescing() override {
    const auto meetings = *std::exchange(batch_, std::nullopt);
    return enqueue("simccl:coalesced", {}, true, true, [=] { return meetings; });
  }

 private:
  Result collective(const char* title, const Tensors& tensors, bool is_async) {
    ++collective_number_;
    auto work = enqueue(title, tensors, is_async, false, [this] {
      return std::vector<Meeting>{{shared_ + kMostRanks * launched_++, rank_, size_}};
    });
    // collective(): a call that is not asynchronous returns no work. The hook needs nccl2's.
    return is_async || is_like_nccl2 ? work : nullptr;
  }

  Result transfer(int from, int to, const Tensors& tensors) {
    const int pair = from * kMostRanks + to;
    const Meeting meeting{shared_ + kMostCalls * (kMostRanks + 2 * pair) + 2 * transfers_[pair]++,
                          from == rank_, 2};
    const std::string title = from == rank_ ? c10::str("simccl:send ", from, "->", to)
                                            : c10::str("simccl:recv ", to, "<-", from);
    if (batch_) {  // pointToPoint(): a call in a batch has an entry with no event, never retired
      batch_->push_back(meeting);
      add_entry(title, tensors, true);
      return is_like_nccl2 ? Result(c10::make_intrusive<PartOfABatch>()) : Result();
    }
    ++p2p_number_;
    return enqueue(title, tensors, true, true, [=] { return std::vector{meeting}; });
  }

  std::shared_ptr<Entry> add_entry(const std::string& title, const Tensors& tensors, bool is_p2p) {
    auto entry = std::make_shared<Entry>(Entry{counts_, collective_number_, p2p_number_, title,
                                               tensors.empty() ? 0 : tensors[0].numel(), is_p2p});
    entry->result = c10::make_intrusive<Future>(c10::AnyEnumType::get());
    std::lock_guard lock(mutex);
    // collective(): nothing is recorded under a capture, and a replay runs none of this code.
    if (keeps_a_record && !device().isStreamCapturing(current_stream())) record.push_back(entry);
    if (record.size() > 2000) record.pop_front();
    return entry;
  }

  Result enqueue(const std::string& title, const Tensors& tensors, bool is_async, bool is_p2p,
                 std::function<std::vector<Meeting>()> meetings) {
    // collective(): an asynchronous call runs on the group's stream, after the caller's work so far.
    const c10::Stream callers = current_stream(), stream = is_async ? stream_ : callers;
    if (is_async) {
      c10::Event ready(kType);
      ready.record(callers);
      ready.block(stream);
    }
    auto work = c10::make_intrusive<Work>(rank_, c10d::OpType::UNKNOWN, title.c_str());
    work->entry = add_entry(title, tensors, is_p2p);
    work->outputs = tensors;
    {
      const c10::StreamGuard on_its_stream(stream);
      launch_meeting(meetings, kernel_time);
      if (!device().isStreamCapturing(stream)) {
        auto end = std::make_shared<c10::Event>(kType);
        end->record(stream);
        // collective(): the future is complete at once, and holds the stream's event.
        work->future = c10::make_intrusive<Future>(c10::ListType::ofTensors(),
                                                   std::vector{stream.device()});
        work->future->markCompleted(tensors);
        std::lock_guard lock(mutex);  // workEnqueue()
        work->entry->end = end;
        unfinished.push_back(work->entry);
        counts_->enqueued = is_p2p ? p2p_number_ : collective_number_;
      }
      // collective(): the range ends at the enqueue, with the group's stream as the current one.
      if (!is_p2p && !is_like_nccl2) work->end_range();
    }
    // pointToPoint(), and nccl2/WorkNCCL.cpp, recordEnd(): here it ends with the caller's.
    if (!title.ends_with("coalesced")) work->end_range();
    return work;
  }

  c10::Stream stream_;
  Counts* counts_;
  std::atomic<int64_t>* shared_;
  uint64_t collective_number_ = 0, p2p_number_ = 0, launched_ = 0;
  std::array<uint64_t, kMostRanks * kMostRanks> transfers_{};
  std::optional<std::vector<Meeting>> batch_;
};

}  // namespace

PYBIND11_MODULE(simccl, module) {
  module.def("create", [](int rank, int size, std::string name, std::string ranks) {
    return c10::intrusive_ptr<c10d::Backend>(c10::make_intrusive<Group>(rank, size, name, ranks));
  });
  module.def("configure", [](bool like_nccl2, bool with_a_record) {
    is_like_nccl2 = like_nccl2;
    keeps_a_record = with_a_record;
  });
  // init.cpp: torch's binding keeps the GIL.
  module.def("dump", [](bool with_entries, bool only_active) {
    return py::bytes(c10d::dump_nccl_trace_json(with_entries, only_active));
  });
  module.def("set_kernel_time", [](int64_t nanoseconds) { kernel_time = nanoseconds; });
  module.def("block_queries", [] { queries_block = true; });
}
