// What every program's main() does.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace expertd {

// Gets the arguments that are not flags.
using ProgramBody = std::function<absl::Status(const std::vector<std::string>& arguments)>;

// Parses the flags, answers --help and --version, and runs `body`. Returns the exit status, having
// printed any failure as one line on stderr.
int RunProgram(const char* name, const char* usage, int argc, char** argv, const ProgramBody& body);

}  // namespace expertd
