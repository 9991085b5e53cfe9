#pragma once

#include "arguments.h"

namespace pulse::cli {

// For a command that decodes a stream without keeping a folder at one of its versions.
inline void add_base_seed_option(CLI::App& app, std::filesystem::path& seed) {
  app.add_option("--seed", seed, "Where the stream's base model is, if it has one")
      ->type_name("MODEL");
}

}  // namespace pulse::cli
