#ifndef HVD_LAUNCHER_SYSTEM_ENVIRONMENT_H_
#define HVD_LAUNCHER_SYSTEM_ENVIRONMENT_H_

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

Variables OwnEnvironment();
// Empty if the variable is not set.
std::string Lookup(const Variables& variables, const std::string& name);
// `assignment` is NAME=value.
void Assign(Variables& variables, absl::string_view assignment);
std::vector<std::string> Assignments(const Variables& variables);

// Whether the variable describes one machine or one shell, and so is not for other hosts.
bool StaysOnThisMachine(const std::string& name);

// HVD_TIME_SCALE, by which tests shorten the graces and back-offs that follow a fault. 1 if unset.
absl::StatusOr<double> TimeScale(const Variables& variables);
inline std::chrono::steady_clock::duration Scaled(std::chrono::duration<double> time,
                                                  double scale) {
  return std::chrono::round<std::chrono::steady_clock::duration>(time * scale);
}

// Quotes the text so that a shell reads it as one word.
std::string ShellQuote(absl::string_view text);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SYSTEM_ENVIRONMENT_H_
