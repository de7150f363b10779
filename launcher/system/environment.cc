#include "launcher/system/environment.h"

#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace hvd::launcher {

Variables OwnEnvironment() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) Assign(variables, *entry);
  return variables;
}

std::string Lookup(const Variables& variables, const std::string& name) {
  const auto found = variables.find(name);
  return found == variables.end() ? "" : found->second;
}

void Assign(Variables& variables, absl::string_view assignment) {
  const size_t sign = assignment.find('=');
  if (sign == absl::string_view::npos) return;
  variables[std::string(assignment.substr(0, sign))] = std::string(assignment.substr(sign + 1));
}

std::vector<std::string> Assignments(const Variables& variables) {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : variables) assignments.push_back(absl::StrCat(name, "=", value));
  return assignments;
}

bool StaysOnThisMachine(const std::string& name) {
  return name.starts_with("BASH_FUNC_") || name.ends_with("CUDA_VISIBLE_DEVICES") ||
         name == "OLDPWD" || name == "HOROVOD_SECRET_KEY" || name == "SLURMD_NODENAME" ||
         name == "SLURM_NODEID";
}

absl::StatusOr<double> TimeScale(const Variables& variables) {
  const std::string text = Lookup(variables, "HVD_TIME_SCALE");
  double scale = 1;
  if (text.empty() || (absl::SimpleAtod(text, &scale) && scale > 0 && scale <= 1)) return scale;
  return absl::InvalidArgumentError("HVD_TIME_SCALE is \"" + text +
                                    "\", but must be a number above 0 and at most 1");
}

std::string ShellQuote(absl::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

}  // namespace hvd::launcher
