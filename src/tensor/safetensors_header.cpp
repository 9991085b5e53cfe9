#include "tensor/safetensors_header.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "base/fail.h"
#include "tensor/json_walk.h"
#include "tensor/layout.h"

namespace pulse {
namespace {

using Kind = JsonEvent::Kind;

constexpr std::string_view kAliasesKey = "pulse.aliases";

// Metadata is free text to safetensors, so a value that is not ours must not fail the file.
Aliases parse_aliases(std::string_view json) {
  Aliases aliases;
  try {
    walk_json(json, kAliasesKey, [&](const JsonEvent& event) {
      if (event.kind == Kind::kEnd) return;
      if (event.kind != (event.depth == 0 ? Kind::kObject : Kind::kString) ||
          aliases.size() == kMaxTensors) {
        fail(Code::kCorrupt, "not a table of names");
      }
      if (event.depth == 1) aliases[std::string(event.key)] = event.text;
    });
  } catch (const Error&) {
    return {};
  }
  return aliases;
}

uint64_t checked_bytes(const TensorInfo& info) {
  try {
    return info.bytes();
  } catch (const Error& error) {
    throw Error(Code::kCorrupt, error.what());
  }
}

// Gathers one tensor from the events inside its entry. Like safetensors, it skips unknown fields,
// and takes the fields as a list and a dtype as {"NAME": null} too.
class EntryReader {
 public:
  EntryReader(std::string_view name, bool is_list) : is_list_(is_list) { tensor_.info.name = name; }

  void visit(const JsonEvent& event) {
    if (event.kind == Kind::kEnd) return;
    if (event.depth == 2) {
      begin_field(event);
    } else if (field_ == kDtype) {
      if (event.kind != Kind::kNull || has_dtype_) refuse("has a dtype that is not a string");
      set_dtype(event.key);
    } else if (field_ != kUnknown) {
      add_number(event);
    }
  }

  StoredTensor finish() {
    seen_[kDtype] = has_dtype_;
    for (size_t field = 0; field < kFields.size(); ++field) {
      if (!seen_[field]) refuse(fmt::format("has no {}", kFields[field]));
    }
    if (offsets_ != 2) refuse("needs exactly two data_offsets");
    if (tensor_.end < tensor_.begin) refuse("ends before it begins");
    const uint64_t needed = checked_bytes(tensor_.info);
    if (needed != tensor_.end - tensor_.begin) {
      refuse(fmt::format("needs {} bytes for its shape and dtype, but its data_offsets span {}",
                         needed, tensor_.end - tensor_.begin));
    }
    return std::move(tensor_);
  }

 private:
  enum Field : size_t { kDtype, kShape, kOffsets, kUnknown };
  static constexpr std::array<std::string_view, 3> kFields = {"dtype", "shape", "data_offsets"};

  [[noreturn]] void refuse(std::string_view fault) const {
    fail(Code::kCorrupt, "tensor {} {}", quote(tensor_.info.name), fault);
  }

  void begin_field(const JsonEvent& event) {
    if (is_list_ && fields_ == kFields.size()) refuse("is a list of more than three fields");
    field_ = is_list_ ? fields_++
                      : std::find(kFields.begin(), kFields.end(), event.key) - kFields.begin();
    if (field_ == kUnknown) return;
    if (std::exchange(seen_[field_], true)) refuse(fmt::format("gives {} twice", kFields[field_]));
    if (field_ != kDtype) {
      if (event.kind != Kind::kArray) refuse(fmt::format("needs a list for {}", kFields[field_]));
    } else if (event.kind == Kind::kString) {
      set_dtype(event.text);
    } else if (event.kind != Kind::kObject) {
      refuse("has a dtype that is not a string");
    }
  }

  void set_dtype(std::string_view name) {
    const std::optional<Dtype> dtype = parse_dtype(name);
    if (!dtype) {
      fail(Code::kUnsupported, "tensor {} has the unknown dtype {}; upgrade PULSE to read it",
           quote(tensor_.info.name), quote(name));
    }
    tensor_.info.dtype = *dtype;
    has_dtype_ = true;
  }

  void add_number(const JsonEvent& event) {
    if (event.kind != Kind::kUnsigned) {
      refuse(fmt::format("needs whole numbers from 0 to 2^64 - 1 in {}", kFields[field_]));
    }
    if (field_ == kOffsets) {
      (offsets_++ == 0 ? tensor_.begin : tensor_.end) = event.number;
      return;
    }
    if (tensor_.info.shape.size() == kMaxRank) {
      refuse(fmt::format("has more than the limit of {} dimensions", kMaxRank));
    }
    tensor_.info.shape.push_back(event.number);
  }

  StoredTensor tensor_;
  bool is_list_;
  bool has_dtype_ = false;
  std::array<bool, kFields.size()> seen_{};
  size_t field_ = kUnknown;
  size_t fields_ = 0;
  size_t offsets_ = 0;
};

class HeaderReader {
 public:
  void visit(const JsonEvent& event) {
    if (event.depth == 0) {
      if (event.kind != Kind::kObject && event.kind != Kind::kEnd) {
        fail(Code::kCorrupt, "the header is not a JSON object");
      }
    } else if (event.depth > 1) {
      entry_ ? entry_->visit(event) : add_metadata(event);
    } else if (event.kind != Kind::kEnd) {
      event.key == kMetadataKey ? begin_metadata(event) : begin_tensor(event);
    } else if (entry_) {
      header_.tensors.push_back(entry_->finish());
      entry_.reset();
    }
  }

  SafetensorsHeader take() { return std::move(header_); }

 private:
  void begin_metadata(const JsonEvent& event) {
    if (std::exchange(has_metadata_, true)) {
      fail(Code::kCorrupt, "the header gives {} twice", kMetadataKey);
    }
    if (event.kind != Kind::kObject && event.kind != Kind::kNull) {
      fail(Code::kCorrupt, "{} is not a JSON object", kMetadataKey);
    }
  }

  void add_metadata(const JsonEvent& event) {
    if (event.kind != Kind::kString) {
      fail(Code::kCorrupt, "{} entry {} is not a string", kMetadataKey, quote(event.key));
    }
    if (event.key == kAliasesKey) header_.aliases = parse_aliases(event.text);
  }

  void begin_tensor(const JsonEvent& event) {
    if (event.key.size() > kMaxNameBytes) {
      fail(Code::kCorrupt, "the name of tensor {} is over the limit of {} bytes", quote(event.key),
           kMaxNameBytes);
    }
    if (event.kind != Kind::kObject && event.kind != Kind::kArray) {
      fail(Code::kCorrupt, "the entry of tensor {} is not a JSON object", quote(event.key));
    }
    if (header_.tensors.size() == kMaxTensors) {
      fail(Code::kCorrupt, "the header has more than the limit of {} tensors", kMaxTensors);
    }
    entry_.emplace(event.key, event.kind == Kind::kArray);
  }

  SafetensorsHeader header_;
  std::optional<EntryReader> entry_;
  bool has_metadata_ = false;
};

void check_names_differ(const std::vector<StoredTensor>& tensors) {
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors) names.emplace_back(tensor.info.name);
  std::sort(names.begin(), names.end());
  if (const auto twice = std::adjacent_find(names.begin(), names.end()); twice != names.end()) {
    fail(Code::kCorrupt, "the header has a duplicate of tensor {}", quote(*twice));
  }
}

// Sorts `tensors` by place, and returns the size of their data.
uint64_t check_data_is_covered(std::vector<StoredTensor>& tensors) {
  const auto by_place = [](const StoredTensor& left, const StoredTensor& right) {
    return std::tie(left.begin, left.end) < std::tie(right.begin, right.end);
  };
  if (!std::is_sorted(tensors.begin(), tensors.end(), by_place)) {
    std::sort(tensors.begin(), tensors.end(), by_place);
  }
  uint64_t covered = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].begin < covered) {
      fail(Code::kCorrupt, "tensors {} and {} overlap", quote(tensors[i - 1].info.name),
           quote(tensors[i].info.name));
    }
    if (tensors[i].begin > covered) {
      fail(Code::kCorrupt, "there is a hole of {} bytes before tensor {}",
           tensors[i].begin - covered, quote(tensors[i].info.name));
    }
    covered = tensors[i].end;
  }
  if (covered > kMaxWeightBytes) {
    fail(Code::kCorrupt, "the header claims {} bytes of weights, over the limit of {}", covered,
         kMaxWeightBytes);
  }
  return covered;
}

std::string aliases_json(const Aliases& aliases) {
  std::string json;
  for (const auto& [name, target] : aliases) {
    json += (json.empty() ? "" : ",") + json_string(name) + ":" + json_string(target);
  }
  return "{" + json + "}";
}

}  // namespace

SafetensorsHeader parse_header(ByteView content) {
  ByteReader in(content, "the header");
  const auto length = in.fixed<uint64_t>();
  if (length > kMaxHeaderBytes) {
    fail(Code::kCorrupt, "the header is {} bytes, over the limit of {}", length, kMaxHeaderBytes);
  }
  const std::string_view json = text_of(in.raw(length));
  in.expect_end();
  // The JSON parser would skip it, and then no loader could read the file.
  if (json.starts_with(kByteOrderMark))
    fail(Code::kCorrupt, "the header starts with a byte order mark");

  HeaderReader reader;
  walk_json(json, "the header", [&](const JsonEvent& event) { reader.visit(event); });
  SafetensorsHeader header = reader.take();
  check_names_differ(header.tensors);
  header.data_bytes = check_data_is_covered(header.tensors);
  return header;
}

Bytes write_header(std::span<const TensorInfo> tensors, const Aliases& aliases) {
  std::string json = fmt::format(R"({{"{}":{{"format":"pt")", kMetadataKey);
  if (!aliases.empty()) {
    json += fmt::format(R"(,"{}":{})", kAliasesKey, json_string(aliases_json(aliases)));
  }
  json += '}';
  uint64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    std::string shape;
    for (const uint64_t extent : tensor.shape) {
      if (!shape.empty()) shape += ',';
      shape += std::to_string(extent);
    }
    const uint64_t end = offset + tensor.bytes();
    json += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                        json_string(tensor.name), dtype_name(tensor.dtype), shape, offset, end);
    offset = end;
  }
  json += '}';
  json.resize((json.size() + 7) / 8 * 8, ' ');

  ByteWriter out;
  out.fixed<uint64_t>(json.size());
  out.raw(view_of(json));
  return out.take();
}

}  // namespace pulse
