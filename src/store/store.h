#pragma once

#include "base/bytes.h"
#include "pulse/store.h"

// src/store holds the places that a stream's objects are kept, and is the only C++ that touches the
// network. It knows keys and bytes, and nothing of versions or weights.
//
// Store, in pulse/store.h, is the interface, and open_store picks an implementation:
// directory_store, http_store, s3_store (which also serves Google and Hugging Face), or one from
// outside (other_stores.h). http/ wraps libcurl and retries a request. aws/ adds the addresses,
// credentials and signatures of the S3 protocol. doctor.h and conformance.h check a store.
namespace pulse {

// Whether the store refuses a second create of one key. Leaves one small object, `probe`.
bool honours_create_only(Store& store, const Cancel& cancel);

}  // namespace pulse
