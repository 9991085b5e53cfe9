#pragma once

#include "analysis/analysis.h"

namespace pulse {

// For a cost that falls to one `saving`th. Compression alone gives BF16 about 1.5.
inline Verdict verdict_on_saving(double saving) {
  return saving >= 10 ? Verdict::kYes : saving >= 2 ? Verdict::kPartly : Verdict::kNo;
}

}  // namespace pulse
