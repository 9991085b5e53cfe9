#include "host/client.h"

#include "base/fail.h"

namespace pulse::host {
namespace {

template <typename T>
ByteView plain_bytes(const T& value) {
  return {reinterpret_cast<const uint8_t*>(&value), sizeof(value)};
}

Bytes request_of(Call call, ByteView argument) {
  ByteWriter out;
  out.fixed(call);
  out.raw(argument);
  return out.take();
}

std::shared_ptr<const MirrorFile> map_or_reuse(File file, const MirrorFiles& mapped) {
  const FileStamp stamp = file.stamp();
  for (const auto& known : mapped) {
    if (known->file.stamp().inode == stamp.inode && known->pages.bytes().size() == stamp.size) {
      return known;
    }
  }
  Pages pages = Pages::of_shared_file(file, 0, stamp.size, Pages::Sharing::kReadOnly);
  return std::make_shared<const MirrorFile>(MirrorFile{std::move(file), std::move(pages)});
}

}  // namespace

Bytes Client::call(Call call, ByteView argument) {
  connection_.send(request_of(call, argument));
  return connection_.receive();
}

bool Client::ask(Call call) {
  const std::scoped_lock lock(mutex_);
  try {
    return this->call(call, {}) == Bytes{1};
  } catch (const Error&) {
    return false;
  }
}

std::optional<Description> Client::describe(uint64_t version) {
  const std::scoped_lock lock(mutex_);
  const Bytes reply = call(Call::kDescribe, plain_bytes(version));
  return reply.empty() ? std::nullopt : std::optional(Description::decode(reply));
}

void Client::want(const Description& version, std::vector<Slice> slices,
                  std::set<size_t> of_peers) {
  Wish wish{version.tensors_digest, std::move(slices), {}};
  std::set<size_t> tensors = std::move(of_peers);
  for (const Slice& slice : wish.slices) tensors.insert(slice.tensor);
  for (const size_t tensor : tensors) wish.names.push_back(version.tensors.at(tensor).name);
  const std::scoped_lock lock(mutex_);
  call(Call::kWant, wish.encode());
  wanted_ = std::make_shared<const RankSlices>(RankSlices{version.tensors, std::move(wish.slices)});
}

std::optional<std::pair<Grant, MirrorFiles>> Client::stage(const StageRequest& request) {
  const std::scoped_lock lock(mutex_);
  const Bytes reply = call(Call::kStage, plain_bytes(request));
  if (reply.empty()) return std::nullopt;
  Grant grant = Grant::decode(reply);
  std::vector<std::optional<File>> received(grant.facts.files);
  for (std::optional<File>& file : received) connection_.receive(&file);
  MirrorFiles files;
  for (std::optional<File>& file : received) {
    if (!file)
      fail(Code::kIo, "cannot open the host's mirror: this process has too many files open");
    files.push_back(map_or_reuse(*std::move(file), mapped_));
  }
  mapped_ = files;
  return std::pair(std::move(grant), std::move(files));
}

void Client::changes(const std::vector<size_t>& slices,
                     const std::function<void(ByteView)>& take_message) {
  ByteWriter out;
  write_all(out, slices);
  const std::scoped_lock lock(mutex_);
  for (Bytes next = call(Call::kChanges, out.view()); !next.empty(); next = connection_.receive()) {
    take_message(next);
  }
}

void Client::read(size_t slice, uint64_t offset, MutableByteView out) {
  const std::scoped_lock lock(mutex_);
  connection_.send(request_of(Call::kRead, plain_bytes(Range{slice, offset, offset + out.size()})));
  connection_.receive_into(out);
}

void Client::close(bool may_come_back) {
  // A call under way could take long to answer, so the service then just lingers.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && !may_come_back) {
    try {
      call(Call::kLeave, {});
    } catch (const Error&) {
      // It has ended already.
    }
  }
  connection_.close();
}

}  // namespace pulse::host
