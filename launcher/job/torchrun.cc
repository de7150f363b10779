#include "launcher/job/torchrun.h"

#include "absl/strings/str_cat.h"
#include "launcher/system/environment.h"
#include "proto/encryption.h"

namespace hvd::launcher {
namespace {

constexpr int kPyTorchPort = 29500;

// With a rank beside it, the variable is left over from another launcher, or a container's default.
std::string UsersChoice(const Options& options, const char* name) {
  return options.environment.contains("RANK") ? "" : Lookup(options.environment, name);
}

}  // namespace

bool ServesStore(const Options& options) {
  // The store has neither a password nor TLS.
  return options.torchrun_variables && !options.elastic &&
         !AsksForEncryption(options.environment) && UsersChoice(options, "MASTER_ADDR").empty() &&
         UsersChoice(options, "MASTER_PORT").empty();
}

Variables TorchrunVariables(const Options& options, const TorchrunJob& job,
                            const Variables& placement, int host_number) {
  if (!options.torchrun_variables) return {};
  Variables variables = {{"RANK", placement.at("HOROVOD_RANK")},
                         {"WORLD_SIZE", placement.at("HOROVOD_SIZE")},
                         {"LOCAL_RANK", placement.at("HOROVOD_LOCAL_RANK")},
                         {"LOCAL_WORLD_SIZE", placement.at("HOROVOD_LOCAL_SIZE")},
                         {"TORCHELASTIC_RUN_ID", job.id}};
  // An elastic job has no lasting rank 0. A program that needs one fails, and trains no copies.
  if (options.elastic) return variables;
  const std::string address = UsersChoice(options, "MASTER_ADDR");
  const std::string port = UsersChoice(options, "MASTER_PORT");
  const std::string own_port = absl::StrCat(job.master.port ? job.master.port : kPyTorchPort);
  variables.insert({{"GROUP_RANK", absl::StrCat(host_number)},
                    {"GROUP_WORLD_SIZE", absl::StrCat(job.host_count)},
                    {"ROLE_NAME", "default"},
                    {"ROLE_RANK", variables["RANK"]},
                    {"ROLE_WORLD_SIZE", variables["WORLD_SIZE"]},
                    {"MASTER_ADDR", address.empty() ? job.master.host : address},
                    {"MASTER_PORT", port.empty() ? own_port : port},
                    {"TORCHELASTIC_RESTART_COUNT", absl::StrCat(job.restart_count)},
                    {"TORCHELASTIC_MAX_RESTARTS", absl::StrCat(options.max_restarts)},
                    {"TORCHELASTIC_USE_AGENT_STORE", job.master.port ? "True" : "False"},
                    {"HVD_MASTER_PORT", address.empty() && port.empty() ? own_port : ""}});
  return variables;
}

}  // namespace hvd::launcher
