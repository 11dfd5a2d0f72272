// An accelerator for the tests, as a PrivateUse1 backend with two devices.
//
// Values are computed on the CPU at the launch. Time is kept apart: each stream has a clock that
// its work moves into the future, so a busy machine does not change what was planted.
#include <ATen/EmptyTensor.h>
#include <ATen/core/GraphImplInterface.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <thread>

#include "meeting.h"

namespace {

using c10::Device, c10::DeviceIndex, c10::Stream;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2, kStreams = 32;
constexpr size_t kLaunchQueue = 1024;  // as CUDA's; a launch past it blocks the host
constexpr int64_t kLater = INT64_MAX;

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
void nap() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

// In the order of Counts in accelerator.py.
enum Counter { kSyncs, kCallsInCapture, kEventsMade, kEventsDestroyed, kCapturesSpoilt, kCounters };
std::atomic<int64_t> counters[kDevices][kCounters];
std::atomic<bool> has_context[kDevices], events_fail;
std::atomic<int64_t> operator_time;
std::atomic<double> clock_factor{1};
thread_local int capture_mode = 0;  // 0 is CUDA's global mode
thread_local DeviceIndex this_device = 0;
thread_local c10::StreamId this_stream[kDevices];
thread_local int operator_depth = 0;

// ---- Streams

// Given the time at which its stream reaches it, when it ends; or kLater if that is not known yet.
using Work = std::function<int64_t(int64_t)>;

struct Queue {
  int64_t clock = 0;
  std::deque<std::pair<int64_t, Work>> unsettled;  // with the time of the launch
  std::deque<int64_t> ends;                        // of the settled work that has not finished

  bool is_full() {
    while (!ends.empty() && ends.front() <= now()) ends.pop_front();
    return ends.size() + unsettled.size() >= kLaunchQueue;
  }
};

std::mutex& queues_mutex = *new std::mutex;
auto* const queues = new Queue[kDevices][kStreams];

bool settle() {
  bool moved = false;
  for (int i = 0; i < kDevices * kStreams; ++i) {
    Queue& queue = queues[i / kStreams][i % kStreams];
    while (!queue.unsettled.empty()) {
      auto& [launched, work] = queue.unsettled.front();
      const int64_t end = work(std::max(queue.clock, launched));
      if (end == kLater) break;
      queue.ends.push_back(queue.clock = end);
      queue.unsettled.pop_front();
      moved = true;
    }
  }
  return moved;
}

// Only a collective makes work wait, and the first one starts the thread that settles it.
void launch(const Stream& stream, auto work) {
  has_context[stream.device_index()] = true;
  std::unique_lock lock(queues_mutex);
  Queue& queue = queues[stream.device_index()][stream.id()];
  while (queue.is_full()) {
    lock.unlock();
    nap();
    lock.lock();
  }
  const int64_t time = now();
  const int64_t end = queue.unsettled.empty() ? work(std::max(queue.clock, time)) : kLater;
  if (end == kLater) {
    queue.unsettled.emplace_back(time, std::move(work));
  } else {
    queue.ends.push_back(queue.clock = end);
  }
}

Stream stream_of(DeviceIndex device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(kType, device), id);
}

Stream current_stream() { return stream_of(this_device, this_stream[this_device]); }

bool is_idle(const Stream& stream) {
  std::lock_guard lock(queues_mutex);
  const Queue& queue = queues[stream.device_index()][stream.id()];
  return queue.unsettled.empty() && queue.clock <= now();
}

// ---- Captures, by the rules of CUDA's global mode

struct Graph;
std::atomic<Graph*> capture;

struct Graph : at::GraphImplInterface {
  std::optional<Stream> stream;
  std::vector<std::function<void()>> nodes;

  explicit Graph(const at::GraphImplArgs&) {}
  void capture_begin(c10::MempoolId_t, at::GraphCaptureMode) override {
    TORCH_CHECK(current_stream().id(), "a graph cannot be captured on the default stream");
    stream = current_stream();
    capture = this;
  }
  void capture_end() override { capture = nullptr; }
  void replay() override {
    for (const auto& node : nodes) node();
  }
  void reset() override { nodes.clear(); }
  void instantiate() override {}
  c10::MempoolId_t pool() const override { return {0, 0}; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string&) override {}
};

Graph* capture_of(const Stream& stream) {
  Graph* graph = capture;
  return graph && graph->stream == stream ? graph : nullptr;
}

void refuse_in_capture(bool is_allowed = false) {
  if (!capture) return;
  ++counters[this_device][kCallsInCapture];
  counters[this_device][kCapturesSpoilt] += !is_allowed;
  TORCH_CHECK(is_allowed, "operation not permitted when a stream is capturing");
}

template <typename Condition>
void wait_until(DeviceIndex device, Condition is_done) {
  refuse_in_capture();
  has_context[device] = true;
  ++counters[device][kSyncs];
  while (!is_done()) nap();
}

void wait_for(const Stream& stream) {
  wait_until(stream.device_index(), [&] { return is_idle(stream); });
}

void run_or_capture(std::function<void()> work) {
  if (Graph* graph = capture_of(current_stream())) {
    graph->nodes.push_back(std::move(work));
  } else {
    work();
  }
}

void keep_busy(int64_t nanoseconds) {
  run_or_capture([=] { launch(current_stream(), [=](int64_t at) { return at + nanoseconds; }); });
}

// ---- Events

using Event = std::shared_ptr<std::atomic<int64_t>>;  // a new one for each record
const Event& event_at(void* handle) { return *static_cast<Event*>(handle); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kType, this_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { this_device = device.index(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(this_device, index_of(device))};
  }
  static DeviceIndex index_of(Device device) {
    return device.has_index() ? device.index() : this_device;
  }

  Stream getStream(Device device) const override {
    return stream_of(index_of(device), this_stream[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream_of(index_of(device), 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> made;
    return stream_of(index_of(device), 1 + made++ % (kStreams / 2 - 1));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<int> taken;
    return stream_of(index_of(device), kStreams / 2 + taken++ % (kStreams / 2));
  }
  Stream exchangeStream(Stream stream) const override {
    const DeviceIndex device = stream.device_index();
    return stream_of(device, std::exchange(this_stream[device], stream.id()));
  }
  bool isStreamCapturing(const Stream& stream) const override { return capture_of(stream); }
  bool queryStream(const Stream& stream) const override {
    refuse_in_capture(capture_mode && !capture_of(stream));
    return is_idle(stream);
  }
  void synchronizeStream(const Stream& stream) const override { wait_for(stream); }
  void synchronizeDevice(const DeviceIndex index) const override {
    const DeviceIndex device = index < 0 ? this_device : index;
    wait_until(device, [=] {
      for (int id = 0; id < kStreams; ++id) {
        if (!is_idle(stream_of(device, id))) return false;
      }
      return true;
    });
  }

  void record(void** handle, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    refuse_in_capture(!capture_of(stream));
    TORCH_CHECK(!events_fail, "an illegal memory access was encountered");
    if (!*handle) {
      *handle = new Event;
      ++counters[stream.device_index()][kEventsMade];
    }
    const Event event = *static_cast<Event*>(*handle) = std::make_shared<Event::element_type>(kLater);
    launch(stream, [event](int64_t reached) { return *event = reached; });
  }
  void block(void* handle, const Stream& stream) const override {
    launch(stream, [event = event_at(handle)](int64_t at) { return std::max<int64_t>(at, *event); });
  }
  bool queryEvent(void* handle) const override {
    refuse_in_capture(capture_mode);
    return *event_at(handle) <= now();
  }
  void synchronizeEvent(void* handle) const override {
    wait_until(this_device, [=] { return *event_at(handle) <= now(); });
  }
  double elapsedTime(void* first, void* second, const DeviceIndex) const override {
    refuse_in_capture(capture_mode);
    TORCH_CHECK(std::max<int64_t>(*event_at(first), *event_at(second)) <= now(), "device not ready");
    return static_cast<float>((*event_at(second) - *event_at(first)) / 1e6 * clock_factor);
  }
  void destroyEvent(void* handle, const DeviceIndex) const noexcept override {
    ++counters[this_device][kEventsDestroyed];
    delete static_cast<Event*>(handle);
  }
};

// ---- Memory

std::mutex allocator_mutex;
std::atomic<int64_t> bytes_taken[kDevices];

struct Allocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    has_context[this_device] = true;
    bytes_taken[this_device] += size;
    void* data = std::aligned_alloc(64, size / 64 * 64 + 64);
    return {data, data, std::free, Device(kType, this_device)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    std::lock_guard lock(allocator_mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = bytes_taken[device];
    return stats;
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
} allocator;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context[device]; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    storage.set_data_ptr_noswap(allocator.allocate(size));  // FSDP frees and refills its parameters
    storage.set_nbytes(size);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetAllocator(c10::DeviceType::CPU);
  }
};

// ---- Operators

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

at::Tensor on_cpu(const at::Tensor& tensor) {
  const auto options = tensor.options().device(at::kCPU);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  return at::native::resize_(tensor, sizes, format);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.is_cpu() && !non_blocking && !operator_depth) wait_for(current_stream());
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

c10::Scalar item(const at::Tensor& tensor) {
  if (!operator_depth) wait_for(current_stream());
  return on_cpu(tensor).item();
}

// In a capture, only an operator that works in place waits for the replay.
void any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Graph* graph = operator_depth ? nullptr : capture_of(current_stream());
  if (graph && op.schema().is_mutable() && op.schema().returns().size() == 1) {
    const auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    const auto is_out = op.schema().arguments().back().is_out();
    stack->push_back(is_out ? arguments.back() : arguments.front());
    graph->nodes.push_back([=, again = arguments] {
      auto own = again;
      any_operator(op, &own);
    });
    return;
  }
  ++operator_depth;
  const auto leave = c10::make_scope_exit([] { --operator_depth; });
  at::native::cpu_fallback(op, stack);
  if (operator_time && operator_depth == 1) keep_busy(operator_time);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&any_operator>());
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

extern "C" {

void start(const char* upper_case_name) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::GraphImplRegistry()->Register(upper_case_name, [](at::GraphImplArgs arguments) {
    return std::unique_ptr<at::GraphImplInterface>(new Graph(arguments));
  });
}

void work(int64_t nanoseconds, int kernels) {
  for (int i = 0; i < kernels; ++i) keep_busy(nanoseconds / kernels);
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

// As another library would, on a stream that torch does not know.
void capture_unseen(bool is_capturing) {
  static Graph graph({});
  graph.stream = stream_of(1, 1);
  capture = is_capturing ? &graph : nullptr;
}

void falsify_clock(double factor) { clock_factor = factor; }
void set_operator_time(int64_t nanoseconds) { operator_time = nanoseconds; }
void break_events() { events_fail = true; }
int64_t counter(int device, int which) { return counters[device][which]; }
bool is_in_use(int device) { return has_context[device]; }

void hold_allocator(bool is_held) { is_held ? allocator_mutex.lock() : allocator_mutex.unlock(); }

}  // extern "C"

// What simccl.cpp builds on. The kernel ends once every member has reached its own. A graph asks
// for new meetings at each replay.
void launch_meeting(std::function<std::vector<Meeting>()> meetings, int64_t nanoseconds) {
  static std::once_flag started;
  std::call_once(started, [] {
    std::thread([] {
      for (;; nap(), nap()) {
        std::lock_guard lock(queues_mutex);
        while (settle()) {}
      }
    }).detach();
  });
  run_or_capture([=] {
    launch(current_stream(), [nanoseconds, all = meetings()](int64_t reached) {
      int64_t last = 0;
      for (const auto& [arrivals, own, members] : all) {
        arrivals[own] = reached;
        for (int i = 0; i < members; ++i) last = std::max(last, arrivals[i] ? arrivals[i].load() : kLater);
      }
      return last == kLater ? kLater : last + nanoseconds;
    });
  });
}
