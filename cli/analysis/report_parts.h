#pragma once

#include "analysis/analysis.h"
#include "json_object.h"
#include "text.h"

// What the reports of `analyze` and `plan` share.
namespace pulse::cli {

using Lines = std::vector<std::string>;

template <typename Item, typename Convert>
auto mapped(const std::vector<Item>& items, const Convert& convert) {
  std::vector<decltype(convert(items[0]))> results;
  results.reserve(items.size());
  for (const Item& item : items) results.push_back(convert(item));
  return results;
}

// Holds `kind` and `format`, with which each report starts.
JsonObject report_of_kind(std::string_view kind);
JsonObject report_json(Verdict verdict, const Lines& text);
JsonObject report_json(const std::map<Dtype, uint64_t>& dtypes);

// After a blank line. The first column is flush left, and the rest flush right.
void add_table(Lines& lines, const std::vector<Lines>& rows);
// After a blank line, each from a new line and wrapped.
void add_sentences(Lines& lines, const Lines& sentences);

// With the digits that tell 99.01% from 99.04%, and never rounded to all or none.
std::string share_text(double share);
// Three digits, and the unit that a power of 1,000 gives.
std::string scaled_text(double value, std::initializer_list<std::string_view> units);
std::string weights_text(double count);  // "7B"
std::string weights_text(uint64_t count);
std::string times_text(double factor);  // "1.5x"
// "BF16", or "BF16 99.90%, F32 0.10%".
std::string dtypes_text(const std::map<Dtype, uint64_t>& dtypes);

}  // namespace pulse::cli
