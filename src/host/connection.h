#pragma once

#include "base/file.h"
#include "pulse/error.h"

namespace pulse {

// Messages over a connected Unix socket, between two processes of one user. Once the other end has
// gone, each call throws kIo. One thread at a time may send, and one may receive.
class Connection {
 public:
  // Throws kDenied if the other end belongs to another user.
  explicit Connection(File socket);

  void send(ByteView message, const File* attached = nullptr) const;
  // The other end's `receive` throws it.
  void send_error(const Error& error) const;
  Bytes receive(std::optional<File>* attached = nullptr) const;
  // For a message that must have exactly this size.
  void receive_into(MutableByteView out) const;

  [[nodiscard]] bool is_open() const;
  // Any thread may call it, to end a call that waits.
  void close() const;

 private:
  struct Header {
    uint64_t bytes = 0;
    uint64_t error = 0;  // 0, or one more than a Code.
  };

  [[nodiscard]] uint64_t receive_size(std::optional<File>* attached) const;
  void send_frame(Header header, ByteView body, const File* attached) const;
  void send_all(ByteView bytes, const File* attached) const;
  void receive_all(MutableByteView out, std::optional<File>* attached) const;

  File socket_;
};

}  // namespace pulse
