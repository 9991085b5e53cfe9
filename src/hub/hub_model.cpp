#include "hub/hub_model.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/fail.h"
#include "store/key.h"
#include "tensor/file_names.h"

namespace pulse {

std::optional<HubModel> HubModel::parse(std::string_view text) {
  // Python's Path turns hf://org into hf:/org.
  if (!text.starts_with("hf:/") || text.starts_with("hf://buckets/")) return std::nullopt;
  const std::string_view rest = text.substr(text.starts_with("hf://") ? 5 : 4);
  const size_t at = rest.find('@');
  HubModel model{std::string(rest.substr(0, at))};
  if (at != std::string_view::npos) model.revision = rest.substr(at + 1);
  if (!is_repository_name(model.repository) ||
      (at != std::string_view::npos && !is_key(model.revision))) {
    fail(Code::kInvalidArgument, "{} is not of the form hf://ORG/NAME or hf://ORG/NAME@REVISION",
         quote(text));
  }
  return model;
}

std::string HubModel::text() const {
  return fmt::format("hf://{}{}{}", repository, revision.empty() ? "" : "@", revision);
}

bool is_repository_name(std::string_view name) {
  constexpr size_t kLongest = 200;
  // The cache writes the slash as "--", and the Hub allows neither that nor "..".
  return name.size() <= kLongest && is_key(name) && std::ranges::count(name, '/') <= 1 &&
         name.find("--") == std::string_view::npos && name.find("..") == std::string_view::npos;
}

bool is_commit(std::string_view revision) {
  constexpr size_t kCommitDigits = 40;
  return revision.size() == kCommitDigits && from_hex(revision);
}

bool is_weights_file_name(std::string_view name) {
  return is_safetensors(name) && folder_part(name).empty() && path_fault(name).empty();
}

}  // namespace pulse
