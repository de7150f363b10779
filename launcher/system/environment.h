#ifndef HVD_LAUNCHER_SYSTEM_ENVIRONMENT_H_
#define HVD_LAUNCHER_SYSTEM_ENVIRONMENT_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "rendezvous/generation.h"

namespace hvd::launcher {

Variables OwnEnvironment();
// Empty if it is not set.
std::string Lookup(const Variables& variables, const std::string& name);
// `assignment` is NAME=value.
void Assign(Variables& variables, absl::string_view assignment);
std::vector<std::string> Assignments(const Variables& variables);

// Makes it one word for a shell.
std::string ShellQuote(absl::string_view text);

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SYSTEM_ENVIRONMENT_H_
