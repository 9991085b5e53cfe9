#pragma once

#include "store/aws/bucket.h"
#include "store/aws/credentials.h"

namespace pulse::aws {

// The source of the credentials for `service`. Google and Hugging Face never get those that are
// meant for AWS, so one process can use all three. Throws kDenied if none are set for the Hub.
CredentialProvider credentials_for(Service service, const Environment& environment,
                                   HttpClient& client);

}  // namespace pulse::aws
