#include "tests/backends/sites.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace hvd {
namespace {

class DirectoryStore final : public KeyValueStore {
 public:
  explicit DirectoryStore(std::string directory) : directory_(std::move(directory)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    if (cancelled_) return absl::CancelledError("The store was cancelled");
    const std::string draft = absl::StrCat(PathOf(key), ".", gettid());
    std::ofstream(draft) << value;
    std::filesystem::rename(draft, PathOf(key));
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    for (; !cancelled_; usleep(2000)) {
      if (const std::ifstream file(PathOf(key)); file) {
        return (std::ostringstream() << file.rdbuf()).str();
      }
    }
    return absl::CancelledError("The store was cancelled");
  }

  void Cancel() override { cancelled_ = true; }

 private:
  std::string PathOf(const std::string& key) const {
    return directory_ + "/" + absl::WebSafeBase64Escape(key);
  }

  std::string directory_;
  std::atomic<bool> cancelled_ = false;
};

int RunProcesses(int count, const std::function<void(int)>& run) {
  std::set<pid_t> running;
  for (int index = 0; index < count; ++index) {
    const pid_t child = fork();
    Expect(child >= 0, "fork() works");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      std::signal(SIGABRT, SIG_DFL);
      run(index);
      _exit(0);
    }
    running.insert(child);
  }
  int finished = 0;
  while (!running.empty()) {
    int status = 0;
    running.erase(wait(&status));
    finished += status == 0;
    // Tests use SIGKILL on purpose.
    if (status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) continue;
    std::fprintf(stderr, "A site ended with wait status %d\n", status);
    for (const pid_t other : running) kill(other, SIGKILL);
  }
  return finished;
}

}  // namespace

void Site::Meet(const std::string& name) const {
  DirectoryStore board(directory);
  Must(board.Set(absl::StrCat("meet/", name, "/", index), "here"));
  for (int other = 0; other < count; ++other) {
    Must(board.Get(absl::StrCat("meet/", name, "/", other)));
  }
}

Group Site::MakeGroup(const std::string& name, const std::function<bool(int)>& is_member) const {
  Group group;
  group.name = name;
  for (int site = 0; site < count; ++site) {
    if (is_member && !is_member(site)) continue;
    if (site == index) group.position = static_cast<int>(group.sites.size());
    group.sites.push_back(site);
    group.weights.push_back(1 + site * 5 % 7);
  }
  return group;
}

int RunSites(int count, Isolation isolation, const std::function<void(const Site&)>& body) {
  std::string directory = std::filesystem::temp_directory_path() / "hvd-sites-XXXXXX";
  Expect(mkdtemp(directory.data()) != nullptr, "a temporary directory can be made");
  std::atomic<int> finished = 0;
  const auto run = [&](int index) {
    DirectoryStore store(directory);
    body({index, count, store, directory});
    ++finished;
  };
  if (isolation == Isolation::kProcesses) {
    finished = RunProcesses(count, run);
  } else {
    std::vector<std::jthread> threads(count);
    for (int index = 0; index < count; ++index) threads[index] = std::jthread(run, index);
  }
  std::filesystem::remove_all(directory);
  return finished;
}

void Expect(bool condition, const std::string& what, int line) {
  if (condition) return;
  std::fprintf(stderr, "Line %d expected: %s\n", line, what.c_str());
  std::abort();
}

void Must(const absl::Status& status, int line) {
  if (!status.ok()) Expect(false, "success, not " + status.ToString(), line);
}

}  // namespace hvd
