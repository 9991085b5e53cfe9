#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "base/file.h"

namespace pulse {

// Shows parts of files where they lie in the page cache, which saves a reader the copy. Each thread
// has one window.
class FileWindows {
 public:
  // A mapped file that shrinks or fails raises SIGBUS, so nothing is shown until a program has
  // given PULSE that signal with this call. A library cannot take it from its host.
  static void take_bus_errors();

  FileWindows();
  FileWindows(const FileWindows&) = delete;
  FileWindows& operator=(const FileWindows&) = delete;
  ~FileWindows();

  // The bytes at `offset` of the file that the caller numbers so, until this thread's next call.
  // Later calls are expected to go on towards `end`. Empty if it is better to read them.
  ByteView show(const File& file, size_t number, uint64_t offset, size_t size, uint64_t end);

  // Whether any bytes that were shown could not be had, and were zeros instead.
  [[nodiscard]] bool lost_bytes() const;

 private:
  struct Window {
    size_t file = 0;
    uint64_t offset = 0;
    MutableByteView mapped;

    void close();
  };

  Window& own_window();

  uint64_t earlier_losses_;
  std::mutex mutex_;
  std::map<std::thread::id, Window> windows_;
};

}  // namespace pulse
