#include "proof/proof.h"
#include "topics.h"

namespace pulse::python {
namespace {

using ProofStates = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

nb::bytes proof_of_states(const ProofStates& hidden, const std::vector<uint32_t>& tokens,
                          const nb::bytes& key) {
  const Bytes key_bytes = to_bytes(key);
  Bytes proof;
  {
    const nb::gil_scoped_release release;
    proof = make_proof({key_bytes, tokens, {hidden.data(), hidden.size()}});
  }
  return to_python(proof);
}

std::vector<double> proof_distances_to_states(const nb::bytes& proof, const ProofStates& hidden,
                                              const std::vector<uint32_t>& tokens,
                                              const nb::bytes& key) {
  const Bytes proof_bytes = to_bytes(proof);
  const Bytes key_bytes = to_bytes(key);
  const nb::gil_scoped_release release;
  return proof_distances(proof_bytes, {key_bytes, tokens, {hidden.data(), hidden.size()}});
}

}  // namespace

void bind_proofs(nb::module_& module) {
  module.attr("PROOF_VERSION") = kProofVersion;
  module.attr("PROOF_BYTES_PER_TOKEN") = kProofBytesPerToken;
  module.def("make_proof", proof_of_states, "hidden"_a, "tokens"_a, "key"_a);
  module.def("proof_distances", proof_distances_to_states, "proof"_a, "hidden"_a, "tokens"_a,
             "key"_a);
}

}  // namespace pulse::python
