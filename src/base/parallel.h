#pragma once

#include <cstddef>
#include <functional>

namespace pulse {

// `requested`, or for 0 the cores that this process may use, up to 16.
unsigned thread_count(unsigned requested);

// Starts `action(worker, item)` for each item in order, on up to `threads` threads, the caller's
// among them. `worker` is below `threads`. After a throw no item starts, and it is thrown here.
void parallel_for(size_t items, unsigned threads,
                  const std::function<void(unsigned worker, size_t item)>& action);

}  // namespace pulse
