#include "rendezvous/status/sockets.h"

#include <google/protobuf/stubs/common.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/crypto.h"
#include "platform/local_socket.h"
#include "platform/settings.h"

namespace hvd {
namespace {

constexpr char kPrefix[] = "hvd-status/";
constexpr size_t kTagBytes = 8;
constexpr auto kPatience = std::chrono::seconds(2);
// Few enough that their descriptors fit under the usual limit, and that no user crowds others out.
constexpr int kMaxJobsPerUser = 64;

std::vector<std::string> StatusSocketNames() {
  const std::string table = ReadFile("/proc/net/unix").value_or("");
  std::set<std::string> names;
  for (const absl::string_view line : absl::StrSplit(table, '\n')) {
    const size_t at = line.find(absl::StrCat(" @", kPrefix));
    if (at != line.npos) names.emplace(line.substr(at + 2));
  }
  return {names.begin(), names.end()};
}

}  // namespace

StatusSocket::StatusSocket(EventLoop& loop, std::function<wire::StatusAnswer()> answer)
    : answer_(std::move(answer)) {
  const std::string job = Prove(absl::StrCat(geteuid()), answer_().job().id()).substr(0, kTagBytes);
  absl::StatusOr<Fd> listener = ListenLocal(absl::StrCat(kPrefix, job, "/", RandomHex(8)));
  if (!listener.ok()) return;
  listener_ = *std::move(listener);
  watch_.emplace(loop, listener_.get(), [this] { OnCaller(); });
}

void StatusSocket::OnCaller() {
  const Fd caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const absl::StatusOr<ucred> peer = PeerOf(caller);
  if (!peer.ok() || (peer->uid != geteuid() && peer->uid != 0)) return;
  wire::StatusAnswer answer = answer_();
  if (peer->uid != geteuid()) answer.clear_access();
  SendPacket(caller, answer.SerializeAsString()).IgnoreError();
}

wire::StatusAnswer DescribeJob(const RendezvousOptions& access, const Generation& generation) {
  wire::StatusAnswer answer;
  wire::JobStatus& job = *answer.mutable_job();
  job.set_id(Printable(access.subset.empty() ? access.job : access.job + "/" + access.subset));
  job.set_generation(static_cast<int>(generation.number));
  wire::StatusAnswer::Access& way = *answer.mutable_access();
  way.set_target(access.target);
  way.set_job(access.job);
  way.set_token(access.token);
  way.set_subset(access.subset);
  way.set_credentials(access.credentials);
  for (const Host& host : generation.hosts) {
    way.add_hosts(host.name);
    job.set_size(job.size() + static_cast<int>(host.ranks.size()));
  }
  return answer;
}

int CountJobs() {
  std::set<std::string> jobs;
  for (const std::string& name : StatusSocketNames()) jobs.insert(name.substr(0, name.rfind('/')));
  return static_cast<int>(jobs.size());
}

std::vector<wire::StatusAnswer> SurveyJobs() {
  std::vector<std::pair<Fd, uid_t>> asked;
  std::map<uid_t, int> counts;
  for (const std::string& name : StatusSocketNames()) {
    absl::StatusOr<Fd> socket = ConnectLocal(name, /*blocking=*/false);
    const absl::StatusOr<ucred> peer = socket.ok() ? PeerOf(*socket) : socket.status();
    if (!peer.ok() || (peer->uid != geteuid() && geteuid() != 0)) continue;
    if (++counts[peer->uid] <= kMaxJobsPerUser) asked.emplace_back(*std::move(socket), peer->uid);
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  std::vector<wire::StatusAnswer> answers;
  for (const auto& [socket, uid] : asked) {
    const auto left = std::chrono::duration_cast<std::chrono::milliseconds>(
        deadline - std::chrono::steady_clock::now());
    WaitReadable(socket, std::max(static_cast<int>(left.count()), 0));
    const absl::StatusOr<Packet> packet = ReceivePacket(socket);
    wire::StatusAnswer answer;
    if (!packet.ok() || !answer.ParseFromString(packet->bytes)) continue;
    answer.mutable_job()->set_uid(uid);
    if (uid != geteuid()) answer.clear_access();  // Another user must not choose whom root calls.
    answers.push_back(std::move(answer));
  }
  return answers;
}

std::string Printable(const std::string& text) {
  // Terminals also obey U+0080 to U+009F.
  const auto is_control = [](uint8_t lead, uint8_t next) { return lead == 0xC2 && next < 0xA0; };
  const bool clean = std::ranges::none_of(text, absl::ascii_iscntrl) &&
                     std::ranges::adjacent_find(text, is_control) == text.end() &&
                     google::protobuf::internal::IsStructurallyValidUTF8(text);
  return clean ? text : absl::CHexEscape(text);
}

}  // namespace hvd
