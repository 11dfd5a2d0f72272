// What keeps our calls from spoiling a graph capture that another library has begun.
//
// The tap includes no vendor's header. It looks these functions up in libraries that the job has
// loaded already, and does without them where there are none.
#pragma once

#include <c10/core/Stream.h>
#include <dlfcn.h>

namespace tap::device {

template <typename Function>
Function* loaded_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(dlsym(handle ? handle : RTLD_DEFAULT, name));
}

struct Driver {
  int (*exchange_capture_mode)(int*) = nullptr;
  int (*ask_if_capturing)(void*, int*) = nullptr;
  void* (*handle_of)(const c10::Stream*) = nullptr;

  static Driver find() {
    Driver found;
    found.exchange_capture_mode =
        loaded_function<int(int*)>("libcuda.so.1", "cuThreadExchangeStreamCaptureMode");
    if (!found.exchange_capture_mode) {
      found.exchange_capture_mode =
          loaded_function<int(int*)>("libamdhip64.so", "hipThreadExchangeStreamCaptureMode");
    }
    found.ask_if_capturing = loaded_function<int(void*, int*)>("libcuda.so.1", "cuStreamIsCapturing");
    // CUDAStream::stream(). That class holds a c10::Stream and nothing else (torch 2.8 to 2.16).
    found.handle_of = loaded_function<void*(const c10::Stream*)>(
        "libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv");
    return found;
  }

  // For torch before 2.13, which cannot be asked. The default stream counts as captured while a
  // stream that synchronises with it is, since an event on it would end that capture.
  bool is_capturing(const c10::Stream& stream) const {
    constexpr int kImplicitCaptureError = 906;
    if (!ask_if_capturing || !handle_of || stream.device_type() != c10::DeviceType::CUDA) return false;
    int status = 0;
    return ask_if_capturing(handle_of(&stream), &status) == kImplicitCaptureError || status;
  }
};

// By default a capture on any thread forbids the query of any event, and is lost if one is made.
// A thread can opt out of that rule, as the watchdog in torch's ProcessGroupNCCL.cpp does.
class BesideCaptures {
 public:
  explicit BesideCaptures(const Driver& driver) : exchange_(driver.exchange_capture_mode) {
    if (exchange_ && exchange_(&mode_)) exchange_ = nullptr;
  }
  BesideCaptures(const BesideCaptures&) = delete;
  ~BesideCaptures() {
    if (exchange_) exchange_(&mode_);
  }

 private:
  static constexpr int kRelaxed = 2;
  int (*exchange_)(int*);
  int mode_ = kRelaxed;
};

}  // namespace tap::device
