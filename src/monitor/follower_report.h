#pragma once

#include "pulse/fleet.h"
#include "stream/access.h"

// The records in which followers report, under followers/ in a place of the user's choice.
namespace pulse {

constexpr Seconds kReportPeriod{10};

// Followers of several streams may share a place and a name, so the key depends on the stream too.
// Throws kInvalidArgument for a bad name.
std::string report_key(const std::string& name, const Stream& stream);
Bytes encode_report(const FollowerReport& report);

// The recent reports of followers that have this stream's id or address, or have reached no stream.
std::vector<FollowerReport> read_reports(const Stream& place, const Stream& stream,
                                         const std::string& stream_id, const Observer& observer,
                                         const Cancel& cancel);

}  // namespace pulse
