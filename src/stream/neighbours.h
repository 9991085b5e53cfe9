#pragma once

#include <functional>

#include "store/store.h"

// A stream's neighbours are the others in its folder or prefix. They are the only places outside
// its own location that a stream can name, and it names one by a single word.
namespace pulse {

// Whether `name` is one part of a key. It then holds no slash, and is neither "." nor "..".
bool is_neighbour_name(std::string_view name);

// The last part of a stream's location.
std::string own_name(const std::string& location);

// Empty for a stream at the top of a bucket or a host, whose neighbours would be other buckets or
// hosts, and for a kind of store whose locations are not known to nest.
std::function<std::shared_ptr<Store>(const std::string& name)> neighbours_of(
    const std::string& location);

}  // namespace pulse
