#include "base/program.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <map>
#include <span>
#include <string_view>

#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"

namespace expertd {
namespace {

// Abseil's own --help lists the libraries' flags or none, and exits with a failure.
void PrintHelp(const char* usage) {
  std::map<std::string, const absl::CommandLineFlag*> flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (absl::EndsWith(flag->Filename(), "/main.cc")) flags.emplace(name, flag);
  }
  std::cout << usage << "\n\nFlags, with their defaults:\n";
  for (const auto& [name, flag] : flags) {
    std::cout << "  --" << name << "=" << flag->DefaultValue() << "\n      " << flag->Help()
              << "\n";
  }
}

void TuneProcess() {
  // Debian's Abseil tracks lock order by default, which nearly halves gRPC's call rate.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Keeps message buffers in the allocator, where they need no new pages for each call.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // gRPC would log failures that the programs report themselves.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
}

}  // namespace

int RunProgram(const char* name, const char* usage, int argc, char** argv,
               const ProgramBody& body) {
  const auto given = [&](std::string_view flag) {
    return std::ranges::contains(std::span(argv, argc), flag);
  };
  absl::Status status;
  try {
    if (given("--help") || given("-h")) {
      PrintHelp(usage);
    } else if (given("--version")) {
      std::cout << name << " " EXPERTD_VERSION "\n";
    } else {
      TuneProcess();
      const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
      status = body({rest.begin() + 1, rest.end()});
    }
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << name << ": " << OneLine(status.message()) << "\n";
  return EXIT_FAILURE;
}

}  // namespace expertd
