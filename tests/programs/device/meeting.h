// How the test device's process group makes a kernel wait for the kernels of other ranks.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

struct Meeting {
  std::atomic<int64_t>* arrivals;  // one time for each member, in memory that they share
  int own, members;
};

void launch_meeting(std::function<std::vector<Meeting>()> meetings, int64_t nanoseconds);
