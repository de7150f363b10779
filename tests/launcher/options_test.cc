#include "launcher/options/options.h"

#include <catch2/catch.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "launcher/options/config_file.h"
#include "launcher/system/environment.h"

namespace hvd::launcher {
namespace {

using Catch::Contains;
using Cases = std::vector<std::pair<std::string, std::string>>;

std::string Show(const absl::StatusOr<HostList>& hosts) {
  if (!hosts.ok()) return std::string(hosts.status().message());
  std::string text;
  for (const HostSlots& host : *hosts) absl::StrAppend(&text, host.name, "*", host.slots, " ");
  return text;
}

absl::StatusOr<Options> Parse(const std::string& line, const Variables& environment = {},
                              const std::string& yaml = "") {
  auto arguments = ParseArguments(absl::StrSplit("hvdrun " + line, ' '));
  if (!arguments.ok()) return arguments.status();
  if (const auto unknown = ApplyConfig(yaml, *arguments); !unknown.ok()) return unknown.status();
  return MakeOptions(*arguments, environment);
}

TEST_CASE("an allocation that counts processors gives each node its share of the ranks") {
  const auto hosts = [](const std::string& line, Variables environment, Variables more = {}) {
    environment.merge(more);
    return Show(Parse(line, environment)->hosts);
  };
  const Variables exclusive = {{"SLURM_JOB_NODELIST", "n[1-2]"},
                               {"SLURM_TASKS_PER_NODE", "64(x2)"}};
  CHECK(hosts("-np 8 x", exclusive) == "n1*4 n2*4 ");
  CHECK(hosts("-np 1 x", exclusive) == "n1*1 ");
  CHECK(hosts("x", exclusive, {{"SLURM_GPUS_ON_NODE", "4"}}) == "n1*4 n2*4 ");
  CHECK(hosts("x", exclusive, {{"SLURM_GPUS_PER_NODE", "a100:2"}}) == "n1*2 n2*2 ");
  CHECK(hosts("-np 2 --min-np 2 --max-np 6 x", exclusive) == "n1*3 n2*3 ");
  CHECK(hosts("-np 8 x", exclusive, {{"SLURM_NTASKS", "128"}}) == "n1*64 n2*64 ");
  CHECK(hosts("-np 8 x", {{"SLURM_JOB_NODELIST", "a,b"}, {"SLURM_TASKS_PER_NODE", "64,2"}}) ==
        "a*6 b*2 ");

  CHECK(hosts("-np 8 x", {{"LSB_MCPU_HOSTS", "a 40 b 40"}}) == "a*4 b*4 ");
  CHECK(hosts("x", {{"LSB_MCPU_HOSTS", "a 40 b 40"}, {"CUDA_VISIBLE_DEVICES", "0,1"}}) ==
        "a*2 b*2 ");
  CHECK(hosts("-np 12 x", {{"LSB_MCPU_HOSTS", "launch 1 a 42 b 42"}}) == "a*6 b*6 ");
  CHECK(hosts("-np 2 x", {{"LSB_MCPU_HOSTS", "l 1 a 4"}, {"CSM_ALLOCATION_ID", "7"}}) == "a*2 ");
  CHECK(hosts("x", {{"LSB_MCPU_HOSTS", "a 1 b 15"}}) == "a*1 b*15 ");
  CHECK(hosts("-np 17 x", {{"LSB_MCPU_HOSTS", "a 1 b 8 c 8"}}) == "a*1 b*8 c*8 ");
  CHECK(hosts("-np 4 --min-np 2 --max-np 8 x", {{"LSB_MCPU_HOSTS", "l 1 a 42 b 42"}}) ==
        "a*4 b*4 ");
}

TEST_CASE("without mpirun, --mpi-args still sets variables") {
  Arguments arguments{{{"num-proc", "1"}, {"mpi", "1"}}, {"x"}};
  arguments.values["mpi-args"] = "-x A=1 -mca pml ob1 -x 'B=two words' -x C -genv D 4";
  const Options options = MakeOptions(arguments, {{"PATH", "/nowhere"}}).value();
  CHECK_FALSE(options.through_mpirun);
  CHECK(options.environment ==
        Variables{{"A", "1"}, {"B", "two words"}, {"D", "4"}, {"PATH", "/nowhere"}});
  CHECK(options.notes == std::vector<std::string>{"ignoring --mpi, because there is no mpirun",
                                                  "without mpirun, ignoring -mca pml ob1"});
  for (const char* wrong : {"-x 'A", "-x A=$(id)", "a; b"}) {
    arguments.values["mpi-args"] = wrong;
    CHECK_FALSE(MakeOptions(arguments, {}).ok());
  }
}

TEST_CASE("host lists are read as people write them") {
  for (const auto& [text, hosts] : Cases{
           {"a:2,b:1,", "a*2 b*1 "},
           {" a:2 , b: 3", "a*2 b*3 "},
           {"\xEF\xBB\xBF# rack 1\r\n\r\na slots=2  # fast, new\r\nb\tSlots = 3\r\n", "a*2 b*3 "},
           {"a slots=2 max_slots=4\nb max-slots=3\nc 5\nd slots=0", "a*2 b*3 c*5 "},
           {"a\nb\na\na:2", "a*4 b*1 "},
           {"n[08-10,12]:2, 10.0.0.[1-2]", "n08*2 n09*2 n10*2 n12*2 10.0.0.1*1 10.0.0.2*1 "},
           {"a 4 all.q@a UNDEFINED\nb 2 all.q@b 0,0:0,1\nc cpu=3", "a*4 b*2 c*3 "},
           {"me@gpu-1.example_x:2,101:3", "me@gpu-1.example_x*2 101*3 "},
           {"me@[fd00::1]:4", "me@fd00::1*4 "},
           {"[::1]:2\nfd00::1:2 slots=3\nfd00::a\n[fd00::5]",
            "::1*2 fd00::1:2*3 fd00::a*1 fd00::5*1 "},
       }) {
    CHECK(Show(ParseHosts(text)) == hosts);
  }
  CHECK(Show(ParseHosts("a\na\nb:3", 2, /*add_repeats=*/false)) == "a*2 b*3 ");
}

TEST_CASE("a bad host is named with its line") {
  for (const auto& [text, error] : Cases{
           {"a\n\nb slots=two", "line 3: 'two' is not a number"},
           {"a:-1", "'-1' is not a number"},
           {"a:", "'' is not a number"},
           {"a:99999999999", "is not a number"},
           {"a b", "is not of the form"},
           {"a:2 slots=3", "gives the slots twice"},
           {"-x:1", "'-x' is not a host"},
           {"a;b:1", "'a;b' is not a host"},
           {"fd00::1:2", "write [address]:slots"},
           {"=", "names no host"},
           {"a,4", "'4' names no host"},
           {":4", "'' is not a host"},
           {"a, slots = 4", "'slots = 4' names no host"},
           {"a slots=4,max_slots=8", "'max_slots=8' names no host"},
           {"n[3-1]", "'3-1' is not a range"},
           {"n[1-2,b", "lacks a ']'"},
           {"[workers]\na", "is neither an IPv6 address nor"},
       }) {
    CHECK_THAT(Show(ParseHosts(text)), Contains(error));
  }
}

TEST_CASE("an allocation needs no -H or -np") {
  const Variables slurm = {{"SLURM_JOB_NODELIST", "r[1-2]n[09-10],big,x[7,11]"},
                           {"SLURM_TASKS_PER_NODE", "2(x4),8,1(x2)"}};
  CHECK(Show(Parse("x", slurm)->hosts) == "r1n09*2 r1n10*2 r2n09*2 r2n10*2 big*8 x7*1 x11*1 ");
  CHECK(Parse("x", slurm)->size == 18);
  CHECK(Show(Parse("-H a:1 x", slurm)->hosts) == "a*1 ");
  CHECK(Show(Parse("-np 7 x", {{"SLURM_JOB_NODELIST", "n[1-2]"}})->hosts) == "n1*4 n2*3 ");
  CHECK(Show(Parse("x", {{"LSB_MCPU_HOSTS", "a 2 b 4 "}})->hosts) == "a*2 b*4 ");
  CHECK_THAT(Show(AllocatedHosts({{"SLURM_JOB_NODELIST", "n[1-x]"}})), Contains("not a range"));
}

TEST_CASE("flags follow argparse's rules") {
  for (const char* line :
       {"-np 2", "-np=2", "--num-proc=2", "--num-p 2", "-n 2", "-np 5 -np 2 --"}) {
    const Options options = Parse(absl::StrCat(line, " A=b run -np 3 --verbose")).value();
    CHECK(options.size == 2);
    CHECK(options.command == std::vector<std::string>{"run", "-np", "3", "--verbose"});
    CHECK(Lookup(options.environment, "A") == "b");
  }
  const Options options = Parse(
                              "-np 2 --min-np 1 -Ha:1,b:2 -p 22 -i key -prefix-timestamp "
                              "--network-interface x --network-interfaces y,z "
                              "--blacklist-cooldown-range 2 9 --mpi-args=-x --mpi run")
                              .value();
  CHECK(options.ssh_flags == std::vector<std::string>{"-p", "22", "-i", "key"});
  CHECK(options.interfaces == "x,y,z");
  CHECK(options.cooldown.value().longest.count() == 9);
  CHECK((options.elastic && options.timestamps));
  CHECK(options.notes == std::vector<std::string>{"ignoring --mpi, because the job is elastic",
                                                  "without mpirun, ignoring -x"});
}

TEST_CASE("a flag wins over the config file, and that over the environment") {
  const Variables inherited = {{"HOROVOD_CACHE_CAPACITY", "1"},
                               {"HOROVOD_CYCLE_TIME", "1"},
                               {"HOROVOD_TIMELINE", "kept"},
                               {"HOROVOD_START_TIMEOUT", "7"}};
  const Options options =
      Parse("-np 1 --cache-capacity 3 --no-autotune --log-hide-timestamp --tcp x", inherited,
            "controller: gloo\n"
            "params: {cache_capacity: 2, cycle_time_ms: 2.5, fusion_threshold_mb: 0.5, other: 1}\n"
            "logging: {level: trace}\n"
            "autotune: {enabled: true, log_file: }\n"
            "stall_check: {enabled: no}\n"
            "logging: {level: info}\n")
          .value();
  CHECK(options.environment == Variables{{"HOROVOD_AUTOTUNE", "0"},
                                         {"HOROVOD_CACHE_CAPACITY", "3"},
                                         {"HOROVOD_CYCLE_TIME", "2.5"},
                                         {"HOROVOD_FUSION_THRESHOLD", "524288"},
                                         {"HOROVOD_LOG_HIDE_TIME", "1"},
                                         {"HOROVOD_LOG_LEVEL", "INFO"},
                                         {"HOROVOD_STALL_CHECK_DISABLE", "1"},
                                         {"HOROVOD_START_TIMEOUT", "7"},
                                         {"HOROVOD_TIMELINE", "kept"},
                                         {"NCCL_IB_DISABLE", "1"}});
  CHECK(options.start_timeout.count() == 7);
}

TEST_CASE("a map's own keys win over those that it merges") {
  const auto options = Parse("-np 1 x", {},
                             "base: &b {cache_capacity: 1, cycle_time_ms: 2}\n"
                             "params: {cache_capacity: 3, <<: *b}");
  CHECK(options.value().environment ==
        Variables{{"HOROVOD_CACHE_CAPACITY", "3"}, {"HOROVOD_CYCLE_TIME", "2"}});
}

TEST_CASE("every YAML document counts") {
  const auto options = Parse("-np 1 x", {},
                             "---\nparams: {cache_capacity: 1}\n---\n---\n"
                             "params: {cache_capacity: 1, cycle_time_ms: 2}\n'': 1\n...\n");
  CHECK(options.value().environment ==
        Variables{{"HOROVOD_CACHE_CAPACITY", "1"}, {"HOROVOD_CYCLE_TIME", "2"}});
}

TEST_CASE("a path may start with a home folder") {
  setenv("HOME", "/home/me", 1);
  const Options options =
      Parse("-np 1 --output-filename=~/out -i ~root/key x", {},
            "timeline: {filename: ~/t.json}\nautotune: {log_file: ~nobody-here/a~}")
          .value();
  CHECK(options.output_folder == "/home/me/out");
  CHECK(options.ssh_flags == std::vector<std::string>{"-i", "/root/key"});
  CHECK(options.environment == Variables{{"HOROVOD_AUTOTUNE_LOG", "~nobody-here/a~"},
                                         {"HOROVOD_TIMELINE", "/home/me/t.json"}});
  CHECK_THAT(Parse("-np 1 --hostfile=~/h x").status().ToString(), Contains("read /home/me/h"));
  CHECK_THAT(Parse("-np 1 --config-file=~/c x").status().ToString(), Contains("read /home/me/c"));
}

TEST_CASE("an encrypted job is not launched with srun") {
  const Variables slurm = {{"SLURM_JOB_ID", "1"}, {"SLURM_JOB_NODELIST", "n[1-2]"}};
  CHECK(Parse("x", slurm)->slurm);
  for (const Options& options :
       {Parse("--encrypt x", slurm).value(), Parse("x", slurm, "encrypt: true").value()}) {
    CHECK(Lookup(options.environment, "HVD_ENCRYPT") == "1");
    CHECK_FALSE(options.slurm);
  }
  CHECK(Parse("--no-encrypt x", slurm, "encrypt: true")->slurm);
  CHECK_THAT(Parse("--launch-with srun HVD_ENCRYPT=yes x", slurm).status().ToString(),
             Contains("token in clear"));
}

TEST_CASE("misuse is named") {
  for (const auto& [line, error] : Cases{
           {"x", "with -np"},
           {"-np 2", "no command"},
           {"-np", "-np needs a value"},
           {"-np 0 x", "a whole number from 1"},
           {"-np 2000000 x", "at most"},
           {"-np 1 --nosuch x", "unknown or ambiguous flag --nosuch"},
           {"-np 1 --stall-check- 1 x", "unknown or ambiguous"},
           {"-np 1 --cycle-time-ms=-1 x", "a number from 0"},
           {"-np 1 --fusion-threshold-mb nan x", "a number from 0"},
           {"-np 1 --autotune-gaussian-process-noise 2 x", "from 0 to 1"},
           {"-np 1 --log-level loud x", "TRACE"},
           {"-np 1 --compression zip x", "fp16, bf16 or int8"},
           {"-np 1 -H a:1 --hostfile f x", "only one of"},
           {"-np 1 --gloo --mpi x", "only one of"},
           {"-np 1 --hostfile /nosuch x", "can't read /nosuch"},
           {"-np 1 --config-file / x", "can't read /"},
           {"-np 3 -H a:2 x", "asks for 3 ranks, but the hosts have 2"},
           {"-np 1 --min-np 2 x", "from --min-np to --max-np"},
           {"-np 1 --blacklist-cooldown-range 9 2 x", "1 <= LO <= HI"},
       }) {
    CHECK_THAT(Parse(line).status().ToString(), Contains(error));
  }
  for (const auto& [yaml, error] : Cases{
           {"a: 1\nb: [", "line "},
           {"params:\n\tcache_capacity: 1", "line 2: illegal map value at or before '\\tcache_cap"},
           {"- a", "not a YAML map"},
           {"params: &p {<<: *p}", "<< takes one map"},
           {"autotune:\n  enabled: maybe", "line 2: autotune.enabled"},
           {"\nparams: {cache_capacity: -1}",
            "line 2: params.cache_capacity must be a whole number"},
           {"params: {cache_capacity: [1]}", "params.cache_capacity must be a single value"},
           {"controller: ssh", "line 1: controller must be gloo or mpi"},
           {"stall_check:\n  shutdown_time_seconds:300",
            "line 1: stall_check must hold keys, not 'shutdown_time_seconds:300'"},
           {"stall_check:\n  shutdown_time_seconds = 300", "stall_check must hold keys"},
           {"stall_check: {shutdown_time_seconds:300}",
            "line 1: stall_check.shutdown_time_seconds:300 is not a key"},
           {"stall_check:\n  - enabled: true", "stall_check must hold keys, not a list"},
           {"autotune: true", "autotune must hold keys, not 'true'"},
           {"controller:gloo", "line 1: this is not a YAML map"},
           {"logging: {level: info}\n---\nlogging: {level: debug}",
            "line 3: logging.level is 'debug', but an earlier YAML document has 'info' on line 1"},
       }) {
    CHECK_THAT(Parse("-np 1 x", {}, yaml).status().ToString(), Contains(error));
  }
}

}  // namespace
}  // namespace hvd::launcher
