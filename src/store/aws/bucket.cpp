#include "store/aws/bucket.h"

#include "base/fail.h"
#include "base/text.h"

namespace pulse::aws {
namespace {

bool only(std::string_view text, std::string_view marks) {
  return text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789" + std::string(marks)) ==
         std::string_view::npos;
}

// A directory bucket is named BASE--ZONE--x-s3, and an access point of one BASE--ZONE--xa-s3.
std::string zone_in_name(std::string_view name) {
  if (!name.ends_with("--x-s3") && !name.ends_with("--xa-s3")) return "";
  name = name.substr(0, name.rfind("--"));
  const size_t mark = name.rfind("--");
  return mark == std::string_view::npos ? "" : std::string(name.substr(mark + 2));
}

bool wants_virtual_host(const Bucket& bucket, const Environment& environment,
                        const Profile& profile) {
  if (bucket.is_directory() && !bucket.endpoint) return true;  // Amazon serves it in no other way.
  std::string style = environment.get("PULSE_S3_ADDRESSING");
  if (style.empty()) style = profile.get("s3.addressing_style");
  // A name with dots would not match Amazon's wildcard certificate.
  if (style.empty() || style == "auto") return !bucket.endpoint && only(bucket.name, "-");
  if (style != "path" && style != "virtual") {
    fail(Code::kInvalidArgument, "the S3 addressing style is {}; it must be auto, path or virtual",
         quote(style));
  }
  return style == "virtual";
}

constexpr std::string_view kHubRoot = "hf://buckets/";
constexpr const char* kHubGateway = "https://s3.hf.co";
constexpr const char* kGoogleEndpoint = "https://storage.googleapis.com";

// Takes the first part off `path`. Its error says `form`, and does not show the location, since
// people try s3://key:secret@host.
std::string take_name(std::string& path, std::string_view form) {
  const size_t slash = path.find('/');
  std::string name = path.substr(0, slash);
  if (name.empty() || name.starts_with('.') || !only(lower_case(name), "-._")) {
    fail(Code::kInvalidArgument, "{}", form);
  }
  path.erase(0, slash + 1);
  return name;
}

// The service, owner, name and prefix.
Bucket parse_location(const std::string& location) {
  Bucket bucket{.service = service_of(location)};
  std::string path = location.substr(location.find("://") + 3);
  while (path.ends_with('/')) path.pop_back();
  path += '/';
  std::string_view form =
      "an S3 location is s3://bucket/prefix, with only letters, digits, '.' and '-' in the "
      "bucket's name; a server's address goes in AWS_ENDPOINT_URL";
  if (bucket.service == Service::kGoogle) {
    form =
        "a Google Cloud Storage location is gs://bucket/prefix, with only letters, digits, '.', "
        "'_' and '-' in the bucket's name";
  } else if (bucket.service == Service::kHub) {
    form =
        "a stream on Hugging Face is hf://buckets/OWNER/BUCKET/prefix; the repository of a model "
        "or a data set cannot hold one";
    if (take_name(path, form) != "buckets") fail(Code::kInvalidArgument, "{}", form);
    bucket.owner = take_name(path, form);
  }
  bucket.name = take_name(path, form);
  bucket.prefix = path;
  for (const std::string_view part : {"//", "/./", "/../"}) {
    if (("/" + path).find(part) != std::string::npos || has_control_characters(path)) {
      fail(Code::kInvalidArgument,
           "the prefix {} has an empty, '.' or '..' part, or a control character", quote(path));
    }
  }
  return bucket;
}

Url endpoint_setting(const Environment& environment, const char* variable, const char* otherwise) {
  const std::string url = environment.get(variable);
  return Url::parse(url.empty() ? otherwise : url, variable);
}

}  // namespace

Service service_of(std::string_view location) {
  const std::string scheme = lower_case(location.substr(0, location.find(':')));
  if (scheme == "hf") return Service::kHub;
  return scheme == "gs" ? Service::kGoogle : Service::kS3;
}

Bucket Bucket::locate(const std::string& location, const Environment& environment,
                      const Profile& profile) {
  Bucket bucket = parse_location(location);
  if (bucket.service == Service::kHub) {
    bucket.endpoint = endpoint_setting(environment, "PULSE_HF_S3_ENDPOINT", kHubGateway);
    bucket.region = "us-east-1";
    return bucket;
  }
  if (bucket.service == Service::kGoogle) {
    bucket.endpoint = endpoint_setting(environment, "PULSE_GCS_ENDPOINT", kGoogleEndpoint);
    bucket.region = "auto";
    return bucket;
  }
  bucket.endpoint = configured_endpoint(environment, profile, "s3");
  // R2's console shows the endpoint with the bucket's name.
  // Reads and writes would work, but under another prefix.
  if (bucket.endpoint && bucket.endpoint->path == "/" + bucket.name) {
    fail(Code::kInvalidArgument,
         "the S3 endpoint {} ends in the bucket's name; leave that part out",
         bucket.endpoint->text());
  }
  bucket.region = configured_region(environment, profile);
  bucket.zone = zone_in_name(bucket.name);
  bucket.virtual_host = wants_virtual_host(bucket, environment, profile);
  return bucket;
}

Url Bucket::url(const std::string& key, const std::string& in_region) const {
  Url address =
      endpoint.value_or(amazon_endpoint(is_directory() ? "s3express-" + zone : "s3", in_region));
  if (!owner.empty()) address.path += "/" + owner;
  if (virtual_host) {
    address.host = name + "." + address.host;
  } else {
    address.path += "/" + name;
  }
  if (!key.empty()) address.path += "/" + percent_encode(prefix + key, "/");
  return address;
}

std::string Bucket::describe(const std::string& key) const {
  std::string text = service == Service::kGoogle ? "gs://" : "s3://";
  if (service == Service::kHub) text = fmt::format("{}{}/", kHubRoot, owner);
  text += fmt::format("{}/{}{}", name, prefix, key);
  if (key.empty()) text.pop_back();
  const char* usual = service == Service::kHub ? kHubGateway : kGoogleEndpoint;
  if (!endpoint || (service != Service::kS3 && endpoint->text() == usual)) return text;
  return fmt::format("{} at {}", text, endpoint->text());
}

}  // namespace pulse::aws
