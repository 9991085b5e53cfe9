#pragma once

#include "store/http/client.h"
#include "store/http/retry.h"

namespace pulse {

// Downloads files by their address, such as a model's from the Hugging Face Hub. It follows
// redirects, retries as a store does, and may be shared by threads.
//
// An absent file throws kNotFound, and a refusal kDenied. Errors name no address, so give them a
// context.
class FileFetcher {
 public:
  using Sink = std::function<void(ByteView)>;

  // `bearer_token` may be empty. It goes only to the scheme, host and port of the address that is
  // asked for, and not to another one that a redirect names.
  FileFetcher(const Environment& environment, std::string bearer_token);

  // A whole file. One over `max_bytes` throws kCorrupt.
  Bytes get(const std::string& url, uint64_t max_bytes, const Cancel& cancel);

  // Gives `sink` each byte from `offset` once, in order and in pieces: `length` bytes, or all the
  // rest. A broken transfer goes on from where it stopped, so the caller must verify a file that
  // could change meanwhile. Throws kCorrupt if the file is too short.
  void read(const std::string& url, uint64_t offset, std::optional<uint64_t> length,
            const Sink& sink, const Cancel& cancel);

 private:
  // One attempt. It moves `position` past the bytes that it delivers.
  void read_from(const std::string& url, uint64_t& position, std::optional<uint64_t> end,
                 const Sink& sink, const Cancel& cancel);

  std::string token_;
  RetryPolicy retries_;
  HttpClient client_;
};

}  // namespace pulse
