#pragma once

#include <optional>
#include <string>
#include <string_view>

// This folder reads models from a Hugging Face Hub, through the cache that Hugging Face's own
// libraries keep. This file has the names of models, and hub.h the client.
namespace pulse {

struct HubModel {
  std::string repository;  // ORG/NAME, or for the oldest models only NAME.
  std::string revision;    // A branch, a tag or a commit. Empty for the main branch.

  // Empty unless `text` is meant as hf://ORG/NAME[@REVISION], and so for a bucket. Throws
  // kInvalidArgument if it is malformed.
  static std::optional<HubModel> parse(std::string_view text);
  [[nodiscard]] std::string text() const;
};

// What passes one of these is safe as a part of a URL or a path: it cannot lead out of its place.
bool is_repository_name(std::string_view name);
bool is_commit(std::string_view revision);
// A safetensors file at the top of a repository.
bool is_weights_file_name(std::string_view name);

}  // namespace pulse
