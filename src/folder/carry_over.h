#pragma once

#include "folder/plan.h"

// Keeping the user's files when their folder is swapped for another: links before the swap, so
// that they are never missing, and a sweep after it, for whatever the links did not cover.
namespace pulse {

struct Carried {
  std::set<std::string> dropped;
  std::map<std::string, uint64_t> twins;  // The inode of each entry that both folders have.
};

// Gives `to` a hard link to each file that `plan` keeps in `from`, where it can, and each folder.
Carried carry_over(const fs::path& from, const fs::path& to, const FolderPlan& plan,
                   const TargetFolder::Simulation& simulation);

// Empties `old`: removes what was dropped or has a twin, and moves all else into `live`. Can be
// run again after a kill. False if something must wait, as a file that is open over NFS does.
bool sweep(const fs::path& old, const fs::path& live, const Carried& carried,
           const TargetFolder::Simulation& simulation);

inline void note_step(const TargetFolder::Simulation& simulation, std::string_view step) {
  if (simulation.after_step) simulation.after_step(step);
}

}  // namespace pulse
