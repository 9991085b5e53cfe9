#include "publish/ranks.h"

#include "base/bytes.h"
#include "base/fail.h"

namespace pulse {
namespace {

// A message ends in a byte that is 0, or one more than the code of the error that it carries.
template <typename Action>
Bytes wrap(const Action& action, std::exception_ptr& thrown) {
  try {
    Bytes message = action();
    message.push_back(0);
    return message;
  } catch (...) {
    if (!thrown) thrown = std::current_exception();
    const Error error = as_error(std::current_exception());
    Bytes message = bytes_of(std::string_view(error.what()));
    message.push_back(static_cast<uint8_t>(error.code()) + 1);
    return message;
  }
}

void unwrap(Bytes& message) {
  if (message.empty()) fail(Code::kCorrupt, "a rank sent an empty message");
  const uint8_t status = message.back();
  message.pop_back();
  if (status != 0) throw Error(static_cast<Code>(status - 1), std::string(text_of(message)));
}

}  // namespace

Error as_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return {Code::kIo, error.what()};
  } catch (...) {
    return {Code::kIo, "an unknown failure"};
  }
}

Ranks::Ranks(std::shared_ptr<Collective> collective) {
  if (!collective || collective->size() == 1) return;
  rank_ = collective->rank();
  collective_ = std::move(collective);
}

Bytes Ranks::agree(Channel channel, const std::function<Bytes()>& report,
                   const std::function<Bytes(const std::vector<Bytes>&)>& decide) const {
  if (alone()) return decide({report()});
  std::exception_ptr thrown;
  std::vector<Bytes> messages = collective_->gather(channel, wrap(report, thrown));
  const auto decide_all = [&] {
    for (size_t rank = 0; rank < messages.size(); ++rank) {
      with_context(fmt::format("rank {}", rank), [&] { unwrap(messages[rank]); });
    }
    return decide(messages);
  };
  Bytes answer = collective_->broadcast(channel, leads() ? wrap(decide_all, thrown) : Bytes());
  if (thrown) std::rethrow_exception(thrown);
  unwrap(answer);
  return answer;
}

}  // namespace pulse
