// What a server said of itself.
#pragma once

#include <memory>
#include <vector>

#include "expertd/client.h"
#include "expertd/v1/expertd.pb.h"

namespace expertd {

using Description = std::shared_ptr<const v1::DescribeResponse>;
using Descriptions = std::vector<Description>;

// Each sets the members that have a field of their name in the description.
void CopyFields(const v1::DescribeResponse& description, ModelInfo& info);
void CopyFields(const v1::DescribeResponse& description, ServerInfo& info);

}  // namespace expertd
