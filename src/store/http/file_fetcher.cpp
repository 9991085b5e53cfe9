#include "store/http/file_fetcher.h"

#include <algorithm>

#include "base/text.h"
#include "store/http/reply.h"

namespace pulse {
namespace {

// Where in the file a reply's body starts. A server may ignore the range, and send it all.
uint64_t start_of_body(const HttpResponse& response) {
  if (response.status != 206) return 0;
  const std::string range = response.header("content-range");  // "bytes 5-9/10"
  const size_t first = range.find(' ') + 1;
  const auto start = parse_decimal(range.substr(first, range.find('-') - first));
  if (!start) fail(Code::kUnavailable, "the reply does not say which bytes it holds");
  return *start;
}

// The file's size, from a 206 or a 416.
std::optional<uint64_t> size_in_range(const HttpResponse& response) {
  const std::string range = response.header("content-range");
  return parse_decimal(range.substr(range.rfind('/') + 1));
}

[[noreturn]] void fail_fetch(const HttpResponse& response, std::string_view token) {
  if (response.from_elsewhere) {
    // That says nothing about the file or the token, and the next try gets a new address.
    fail(Code::kUnavailable, "the server to which it redirects answered {}", response.status);
  }
  // The Hub explains a refusal in these headers.
  const ServiceError error{response.header("x-error-code"),
                           without_secret(response.header("x-error-message"), token)};
  if (response.status == 404 || response.status == 410) {
    fail(Code::kNotFound, "the server answered {}{}", response.status,
         error.message.empty() ? "" : " " + quote(error.message));
  }
  fail_reply(response, error);
}

}  // namespace

FileFetcher::FileFetcher(const Environment& environment, std::string bearer_token)
    : token_(std::move(bearer_token)),
      retries_(RetryPolicy::from(environment)),
      client_(HttpSettings::from(environment)) {}

Bytes FileFetcher::get(const std::string& url, uint64_t max_bytes, const Cancel& cancel) {
  return with_retries(retries_, cancel, [&] {
    Bytes file;
    const auto append = [&](ByteView piece) {
      if (piece.size() > max_bytes - file.size()) {
        fail(Code::kCorrupt, "the file is over the limit of {} bytes", max_bytes);
      }
      file.insert(file.end(), piece.begin(), piece.end());
    };
    uint64_t position = 0;
    read_from(url, position, std::nullopt, append, cancel);
    return file;
  });
}

void FileFetcher::read(const std::string& url, uint64_t offset, std::optional<uint64_t> length,
                       const Sink& sink, const Cancel& cancel) {
  const std::optional<uint64_t> end = length ? std::optional(offset + *length) : std::nullopt;
  uint64_t position = offset;
  for (int failures = 0; position != end;) {
    const uint64_t before = position;
    try {
      return read_from(url, position, end, sink, cancel);
    } catch (const Error& error) {
      failures = position > before ? 1 : failures + 1;
      wait_or_give_up(retries_, failures, error, cancel);
    }
  }
}

void FileFetcher::read_from(const std::string& url, uint64_t& position, std::optional<uint64_t> end,
                            const Sink& sink, const Cancel& cancel) {
  HttpRequest request{.url = url, .follow_redirects = true};
  if (!token_.empty()) request.headers["authorization"] = "Bearer " + token_;
  if (position > 0 || end) {
    request.headers["range"] =
        fmt::format("bytes={}-{}", position, end ? std::to_string(*end - 1) : "");
  }
  std::optional<uint64_t> next;  // The place in the file of the next byte to arrive.
  request.on_body = [&](const HttpResponse& head, ByteView piece) {
    if (!next) {
      check_is_object({head.status, head.headers, bytes_of(piece)});
      next = start_of_body(head);
      if (*next > position) fail(Code::kUnavailable, "the reply holds other bytes than were asked");
    }
    const uint64_t start = *next;
    *next += piece.size();
    const uint64_t stop = std::min(*next, end.value_or(*next));
    if (stop > position) {
      sink(piece.subspan(position - start, stop - position));
      position = stop;
    }
    return stop == *next;
  };

  const HttpResponse response = client_.send(request, cancel);
  const int status = response.status;
  if (status != 200 && status != 206 && status != 416) fail_fetch(response, token_);
  if (position == end) return;
  if (!next && status == 200) check_is_object(response);
  const std::optional<uint64_t> size = status == 200 ? next.value_or(0) : size_in_range(response);
  if (!size || *size > position) fail(Code::kUnavailable, "the reply was cut short");
  if (end || *size < position) fail(Code::kCorrupt, "the file has only {} bytes", *size);
}

}  // namespace pulse
