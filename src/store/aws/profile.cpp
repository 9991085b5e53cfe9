#include "store/aws/profile.h"

#include "base/fail.h"
#include "base/file.h"
#include "base/text.h"

namespace pulse::aws {
namespace {

using Settings = decltype(Profile::settings);
using Sections = std::map<std::string, Settings>;
constexpr size_t kNone = std::string_view::npos;

// Drops a byte order mark, and reads the UTF-16 that Windows PowerShell writes.
std::string as_utf8(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) return std::string(text.substr(3));
  const bool big_endian = text.starts_with("\xFE\xFF");
  if (!big_endian && !text.starts_with("\xFF\xFE")) return std::string(text);
  std::u16string units;
  for (size_t at = 2; at + 1 < text.size(); at += 2) {
    const auto unit = load<uint16_t>(view_of(text).data() + at);
    units += static_cast<char16_t>(big_endian ? (unit << 8) | (unit >> 8) : unit);
  }
  try {
    return fs::path(units)
        .string();  // The standard library's one converter that is not deprecated.
  } catch (const fs::filesystem_error&) {
    fail(Code::kInvalidArgument, "it is not valid UTF-16");
  }
}

// A value without a trailing comment or quotes around it. A command is kept as it is.
std::string_view plain_value(std::string_view name, std::string_view value) {
  if (name == "credential_process") return trimmed(value);
  for (const std::string_view mark : {" #", "\t#", " ;", "\t;"})
    value = value.substr(0, value.find(mark));
  value = trimmed(value);
  const bool quoted = value.size() >= 2 && value.front() == value.back() &&
                      (value.front() == '"' || value.front() == '\'');
  return quoted ? value.substr(1, value.size() - 2) : value;
}

// "[ profile  a ]" names the section "profile a".
std::string section_name(std::string_view inside) {
  inside = trimmed(inside);
  const size_t space = inside.find_first_of(" \t");
  const std::string_view kind = inside.substr(0, space);
  if (space == kNone || (kind != "profile" && kind != "services")) return std::string(inside);
  return fmt::format("{} {}", kind, plain_value("", inside.substr(space)));
}

Sections parse_sections(std::string_view text) {
  Sections sections;
  Settings* section = nullptr;
  std::string group;  // A setting with no value, under which deeper lines nest.
  size_t group_indent = 0;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view raw = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(raw.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(1, text.size()));
    const std::string_view line = trimmed(raw);
    if (line.empty() || line.front() == '#' || line.front() == ';') continue;
    if (line.front() == '[' && line.find(']') != kNone) {
      section = &sections[section_name(line.substr(1, line.find(']') - 1))];
      group.clear();
      continue;
    }
    const size_t equals = line.find_first_of("=:");
    if (section == nullptr || equals == kNone) {
      // The line is not shown, since it may hold a secret.
      fail(Code::kInvalidArgument, "line {} is neither a [profile] nor a 'name = value' under one",
           number);
    }
    const std::string name = lower_case(trimmed(line.substr(0, equals)));
    const std::string_view value = plain_value(name, line.substr(equals + 1));
    const size_t indent = raw.find_first_not_of(" \t");
    if (!group.empty() && indent > group_indent) {
      (*section)[fmt::format("{}.{}", group, name)] = value;
    } else {
      (*section)[name] = value;
      group = value.empty() ? name : "";
      group_indent = indent;
    }
  }
  return sections;
}

Sections read_sections(const Environment& environment, std::string_view variable,
                       std::string_view file) {
  std::string path = environment.get(variable);
  if (path.empty()) path = fmt::format("~/.aws/{}", file);
  if (path.starts_with("~/")) {
    if (environment.get("HOME").empty()) return {};
    path.replace(0, 1, environment.get("HOME"));
  }
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return {};
  const Bytes bytes = read_file(path, 16 * kMiB).value_or(Bytes());
  return with_context(quote(path), [&] { return parse_sections(as_utf8(text_of(bytes))); });
}

}  // namespace

std::optional<Profile> Profile::find(const Environment& environment, const std::string& name) {
  const Sections config = read_sections(environment, "AWS_CONFIG_FILE", "config");
  const Sections credentials =
      read_sections(environment, "AWS_SHARED_CREDENTIALS_FILE", "credentials");
  Profile profile{name};
  const auto take = [&](const Sections& sections, const std::string& section,
                        const std::string& prefix) {
    const auto found = sections.find(section);
    if (found == sections.end()) return false;
    for (const auto& [setting, value] : found->second) profile.settings[prefix + setting] = value;
    return true;
  };
  bool found = name == "default";
  if (found) take(config, name, "");
  found = take(config, "profile " + name, "") || found;
  found = take(credentials, name, "") || found;
  if (!found) return std::nullopt;
  profile.has_keys_in_credentials_file =
      credentials.contains(name) && credentials.at(name).contains("aws_access_key_id");
  take(config, "services " + profile.get("services"), "services.");
  return profile;
}

Profile Profile::load(const Environment& environment, const std::string& name) {
  if (std::optional<Profile> profile = find(environment, name)) return *std::move(profile);
  fail(Code::kInvalidArgument,
       "there is no AWS profile {}: the config file has no [profile NAME] section for it, and the "
       "credentials file no [NAME]",
       quote(name));
}

Profile Profile::selected(const Environment& environment) {
  const std::string name = environment.first_of({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  return load(environment, name.empty() ? "default" : name);
}

std::string Profile::get(std::string_view setting) const {
  const auto found = settings.find(setting);
  return found == settings.end() ? "" : found->second;
}

bool is_region(std::string_view text) {
  return !text.empty() && text.size() < 64 &&
         lower_case(text).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == kNone;
}

std::string configured_region(const Environment& environment, const Profile& profile) {
  std::string region = environment.first_of({"AWS_REGION", "AWS_DEFAULT_REGION"});
  if (region.empty()) region = profile.get("region");
  if (region.empty()) return "us-east-1";
  if (!is_region(region))
    fail(Code::kInvalidArgument, "{} is not the name of a region", quote(region));
  return region;
}

std::optional<Url> configured_endpoint(const Environment& environment, const Profile& profile,
                                       std::string_view service) {
  if (environment.is_true("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")) return std::nullopt;
  for (const char* variable :
       {service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"}) {
    if (const std::string url = environment.get(variable); !url.empty())
      return Url::parse(url, variable);
  }
  for (const std::string& setting :
       {fmt::format("services.{}.endpoint_url", service), fmt::format("{}.endpoint_url", service),
        std::string("endpoint_url")}) {
    if (const std::string url = profile.get(setting); !url.empty()) {
      return Url::parse(url, "endpoint_url in the AWS profile " + quote(profile.name));
    }
  }
  return std::nullopt;
}

Url amazon_endpoint(std::string_view service, std::string_view region) {
  return {"https", fmt::format("{}.{}.amazonaws.com{}", service, region,
                               region.starts_with("cn-") ? ".cn" : "")};
}

}  // namespace pulse::aws
