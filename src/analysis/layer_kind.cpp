#include "analysis/layer_kind.h"

#include <algorithm>
#include <cctype>

namespace pulse {

std::string layer_kind(const TensorInfo& tensor) {
  std::string name = "." + tensor.name + ".";
  for (char& letter : name) {
    letter = letter == '/' ? '.' : static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  }
  const auto has = [&](std::initializer_list<std::string_view> parts) {
    return std::any_of(parts.begin(), parts.end(),
                       [&](std::string_view part) { return name.find(part) != name.npos; });
  };
  if (has({"lora_"})) return "adapter";
  if (has({"norm", ".ln_", ".ln.", ".ln1.", ".ln2."})) return "norm";
  if (has({"bias."})) return "bias";
  if (has({"_scale.", "_scale_inv.", "_scales.", ".scales."})) return "scale";
  if (has({"lm_head", ".embed_out.", ".output_layer.", ".score.", ".classifier."}) ||
      name == ".output.weight.") {
    return "head";
  }
  if (has({"embed", ".wte.", ".wpe.", ".shared."})) return "embedding";
  if (has({"attn", "attention"})) return "attention";
  if (has({"router", ".mlp.gate.", "moe.gate."})) return "router";
  if (has({"expert"})) return "experts";
  if (has({"mlp", "ffn", "feed_forward", ".fc1.", ".fc2.", ".intermediate.", ".output.dense."})) {
    return "mlp";
  }
  return "other";
}

}  // namespace pulse
