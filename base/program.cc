#include "base/program.h"

#include <malloc.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <map>
#include <ranges>
#include <span>
#include <string_view>

#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "base/host_limits.h"
#include "base/status.h"

namespace expertd {
namespace {

// The program's, without those of its libraries.
std::map<std::string, const absl::CommandLineFlag*> OwnFlags() {
  std::map<std::string, const absl::CommandLineFlag*> flags;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    if (absl::EndsWith(flag->Filename(), "/main.cc")) flags.emplace(name, flag);
  }
  return flags;
}

// Abseil's own --help lists the libraries' flags or none, and exits with a failure.
void PrintHelp(const char* usage) {
  std::cout << usage << "\n\nFlags, with their defaults:\n";
  for (const auto& [name, flag] : OwnFlags()) {
    std::cout << "  --" << name << "=" << flag->DefaultValue() << "\n      " << flag->Help()
              << "\n";
  }
}

// Abseil would refuse an unknown flag too, but suggests nothing.
absl::Status CheckFlagNames(std::span<char*> arguments) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    absl::string_view text = arguments[i];
    if (text == "--") break;
    if (text == "-" || !absl::ConsumePrefix(&text, "-")) continue;
    absl::ConsumePrefix(&text, "-");
    const std::string name(text.substr(0, text.find('=')));
    if (const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(name)) {
      if (name == text && !flag->IsOfType<bool>()) ++i;  // Its value follows.
    } else if (!name.starts_with("no") || absl::FindCommandLineFlag(name.substr(2)) == nullptr) {
      auto names = OwnFlags() | std::views::keys | std::ranges::to<std::vector>();
      names.insert(names.end(), {"help", "version"});
      const std::string closest = ClosestTo(name, names);
      return Invalid("unknown flag --", name,
                     closest.empty() ? "; see --help" : "; did you mean --" + closest + "?");
    }
  }
  return absl::OkStatus();
}

void TuneProcess() {
  // Debian's Abseil tracks lock order by default, which nearly halves gRPC's call rate.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Keeps message buffers in the allocator, where they need no new pages for each call.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // gRPC would log failures that the programs report themselves.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
  RaiseDescriptorLimit();
  // A write beyond `ulimit -f` then fails as any other does, and leaves no draft behind.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
}

absl::Status ParseAndRun(int argc, char** argv, const ProgramBody& body) {
  const std::span arguments = std::span(argv, argc).subspan(1);
  const auto allows_unknown = [](std::string_view text) { return text.contains("-undefok"); };
  if (std::ranges::none_of(arguments, allows_unknown)) {
    EXPERTD_RETURN_IF_ERROR(CheckFlagNames(arguments));
  }
  TuneProcess();
  const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
  return body({rest.begin() + 1, rest.end()});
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
      status = ParseAndRun(argc, argv, body);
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
