#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "base/pages.h"
#include "host/connection.h"
#include "host/messages.h"

namespace pulse::host {

// A file of the host's mirror, mapped for reading.
struct MirrorFile {
  File file;
  Pages pages;
};
using MirrorFiles = std::vector<std::shared_ptr<const MirrorFile>>;

// The slices that a rank holds, and the tensors that they are in.
struct RankSlices {
  std::vector<TensorInfo> tensors;
  std::vector<Slice> slices;
};

// One rank's calls to its host's service. Threads may share it. messages.h says what each does.
class Client {
 public:
  explicit Client(File socket) : connection_(std::move(socket)) {}

  std::optional<Description> describe(uint64_t version);
  // `of_peers` are tensors that other ranks on this host will want.
  void want(const Description& version, std::vector<Slice> slices, std::set<size_t> of_peers = {});
  // What `want` was last given.
  [[nodiscard]] const std::shared_ptr<const RankSlices>& wanted() const { return wanted_; }
  std::optional<std::pair<Grant, MirrorFiles>> stage(const StageRequest& request);
  void changes(const std::vector<size_t>& slices,
               const std::function<void(ByteView)>& take_message);
  void read(size_t slice, uint64_t offset, MutableByteView out);
  // These three are false, and do not throw, if the service has ended.
  bool renew() { return ask(Call::kRenew); }
  bool hold() { return ask(Call::kHold); }
  bool release() { return ask(Call::kRelease); }

  [[nodiscard]] bool is_connected() const { return connection_.is_open(); }
  // Ends any call that another thread is in. Unless the rank may come back, the service frees its
  // mirror as soon as no other rank uses it.
  void close(bool may_come_back);

 private:
  // The caller has locked the mutex.
  Bytes call(Call call, ByteView argument);
  bool ask(Call call);

  std::mutex mutex_;
  Connection connection_;
  std::shared_ptr<const RankSlices> wanted_;
  MirrorFiles mapped_;  // Kept between versions, since mapping the pages again is slow.
};

}  // namespace pulse::host
