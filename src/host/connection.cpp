#include "host/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "base/fail.h"

namespace pulse {
namespace {

// The arguments of sendmsg or recvmsg, with room for one descriptor.
struct Envelope {
  explicit Envelope(ByteView bytes) : data{const_cast<uint8_t*>(bytes.data()), bytes.size()} {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
  }

  void make_room_for_descriptor() {
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec data;
  msghdr header{};
  alignas(cmsghdr) std::array<uint8_t, CMSG_SPACE(sizeof(int))> control{};
};

[[noreturn]] void fail_closed() { fail(Code::kIo, "the host's PULSE service has ended"); }

}  // namespace

Connection::Connection(File socket) : socket_(std::move(socket)) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (::getsockopt(socket_.descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    fail_errno("identify the other end of", socket_.path());
  }
  if (peer.uid != ::geteuid()) {
    fail(Code::kDenied, "user {} has taken the address of this host's PULSE service", peer.uid);
  }
}

void Connection::send(ByteView message, const File* attached) const {
  send_frame({message.size(), 0}, message, attached);
}

void Connection::send_error(const Error& error) const {
  const ByteView text = view_of(error.what());
  send_frame({text.size(), static_cast<uint64_t>(error.code()) + 1}, text, nullptr);
}

void Connection::send_frame(Header header, ByteView body, const File* attached) const {
  send_all({reinterpret_cast<const uint8_t*>(&header), sizeof(header)}, attached);
  send_all(body, nullptr);
}

uint64_t Connection::receive_size(std::optional<File>* attached) const {
  Header header;
  receive_all({reinterpret_cast<uint8_t*>(&header), sizeof(header)}, attached);
  if (header.error == 0) return header.bytes;
  Bytes text(header.bytes);
  receive_all(text, nullptr);
  throw Error(static_cast<Code>(header.error - 1), std::string(text_of(text)));
}

Bytes Connection::receive(std::optional<File>* attached) const {
  Bytes body(receive_size(attached));
  receive_all(body, nullptr);
  return body;
}

void Connection::receive_into(MutableByteView out) const {
  if (receive_size(nullptr) == out.size()) return receive_all(out, nullptr);
  close();
  fail(Code::kIo, "the host's PULSE service sent a reply of the wrong size");
}

void Connection::send_all(ByteView bytes, const File* attached) const {
  while (!bytes.empty()) {
    Envelope envelope(bytes);
    if (attached != nullptr) {
      envelope.make_room_for_descriptor();
      cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
      control->cmsg_len = CMSG_LEN(sizeof(int));
      control->cmsg_level = SOL_SOCKET;
      control->cmsg_type = SCM_RIGHTS;
      store(CMSG_DATA(control), attached->descriptor());
    }
    const ssize_t sent = ::sendmsg(socket_.descriptor(), &envelope.header, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) fail_closed();
    bytes = bytes.subspan(sent);
    attached = nullptr;
  }
}

void Connection::receive_all(MutableByteView out, std::optional<File>* attached) const {
  while (!out.empty()) {
    Envelope envelope(out);
    if (attached != nullptr) envelope.make_room_for_descriptor();
    const ssize_t got = ::recvmsg(socket_.descriptor(), &envelope.header, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) fail_closed();
    if (const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header); control && attached) {
      attached->emplace(load<int>(CMSG_DATA(control)), "the host's mirror");
    }
    out = out.subspan(got);
  }
}

bool Connection::is_open() const {
  pollfd state{socket_.descriptor(), POLLRDHUP, 0};
  return ::poll(&state, 1, 0) <= 0;
}

void Connection::close() const { ::shutdown(socket_.descriptor(), SHUT_RDWR); }

}  // namespace pulse
