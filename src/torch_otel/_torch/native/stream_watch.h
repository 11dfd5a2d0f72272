// Tells the courier whether the steps' stream still has work while the job makes no progress.
//
// A rank whose stream is idle does not wait for a peer. This runs on a thread that never takes the
// GIL, because a rank that waits in a full launch queue may be holding that.
#pragma once

#include <signal.h>

#include <thread>

#include "device_marks.h"

namespace tap::device {

inline uint64_t progress_so_far() {
  std::lock_guard lock(state.mutex);
  return state.open_work ? *reinterpret_cast<uint64_t*>(state.open_work + kProgressAt) : 0;
}

// The query may block for as long as the job does, so no mutex is held during it. Only the default
// stream is asked about, as that one can never be captured.
inline void look_at_stream(c10::Device device, uint64_t progress) {
  const c10::Stream stream(c10::Stream::DEFAULT, device);
  const BesideCaptures beside(marks->driver);
  marks->backend->setDevice(device);  // or this thread would give device 0 a context
  if (marks->is_capturing || is_being_captured(*marks->backend, stream)) return;
  const uint64_t reading = 2 * progress + !marks->backend->queryStream(stream);
  std::lock_guard lock(state.mutex);
  if (state.open_work) *reinterpret_cast<uint64_t*>(state.open_work + kStreamReadingAt) = reading;
}

inline void watch_stream(c10::DeviceType type, uint64_t start) {
  pthread_setname_np(pthread_self(), "torch-otel");
  for (uint64_t earlier = 0;;) {
    sleep(1);
    if (!marks->is_on || marks->starts != start) return;
    const uint64_t progress = progress_so_far();
    const int index = marks->watched_device;
    if (std::exchange(earlier, progress) != progress || !progress || index < 0) continue;
    try {
      look_at_stream(c10::Device(type, index), progress);
    } catch (const std::exception& error) {
      std::lock_guard lock(marks->mutex);
      give_up(error);
    }
  }
}

// The thread takes none of the program's signals, and ends once the marks are off.
inline void start_watching_stream(c10::DeviceType type) {
  sigset_t all, usual;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &usual);
  try {
    std::thread(watch_stream, type, marks->starts.load()).detach();
  } catch (const std::system_error&) {  // the process may start no more threads
  }
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
}

}  // namespace tap::device
