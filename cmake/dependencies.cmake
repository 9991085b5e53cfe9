find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(CURL 7.87 REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(pugixml REQUIRED)
# pkg-config picks the shared zstd; Debian's static one cannot go into a shared object.
pkg_check_modules(PULSE_CODING REQUIRED IMPORTED_TARGET libzstd liblz4 libisal)

set(PULSE_DEPENDENCIES
  Threads::Threads OpenSSL::Crypto CURL::libcurl fmt::fmt hwy::hwy nlohmann_json::nlohmann_json
  pugixml::pugixml PkgConfig::PULSE_CODING)
