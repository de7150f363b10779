#include "daemon/timeline/file.h"

#include <fcntl.h>
#include <sched.h>

#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr absl::string_view kClosing = "\n]\n";

bool WriteAt(int fd, absl::string_view text, int64_t offset) {
  while (!text.empty()) {
    const ssize_t written = pwrite(fd, text.data(), text.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return false;
    text.remove_prefix(written);
    offset += written;
  }
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<TimelineFile>> TimelineFile::Create(const std::string& path,
                                                                   TraceOptions options,
                                                                   Warn warn) {
  // Without O_NONBLOCK, a named pipe would hang here.
  Fd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666));
  if (!fd.valid()) return SystemError("Can't write the timeline " + path);
  std::unique_ptr<TimelineFile> file(
      new TimelineFile(path, std::move(fd), std::move(options), std::move(warn)));
  std::string text = "[\n" + file->trace_.Header();
  HVD_RETURN_IF_ERROR(file->Extend(text));
  file->writer_ = std::thread(&TimelineFile::Run, file.get());
  return file;
}

TimelineFile::TimelineFile(std::string path, Fd file, TraceOptions options, Warn warn)
    : path_(std::move(path)),
      file_(std::move(file)),
      warn_(std::move(warn)),
      trace_(std::move(options)) {}

TimelineFile::~TimelineFile() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  if (writer_.joinable()) writer_.join();
}

void TimelineFile::Add(std::vector<TimelineRecord> records) {
  {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() >= kMostWaiting) {
      overflowed_ = true;
      return;
    }
    std::ranges::move(records, std::back_inserter(waiting_));
  }
  changed_.notify_one();
}

void TimelineFile::Run() {
  // Under SCHED_BATCH, waking this thread never preempts a training thread.
  const sched_param priority{};
  sched_setscheduler(0, SCHED_BATCH, &priority);
  bool failed = false;
  bool told_of_overflow = false;
  std::string text;
  for (bool closing = false; !closing;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !waiting_.empty(); });
    const std::vector<TimelineRecord> records = std::exchange(waiting_, {});
    const bool overflowed = overflowed_;
    closing = closing_;
    lock.unlock();

    if (failed || records.empty()) continue;
    if (overflowed && !std::exchange(told_of_overflow, true)) {
      warn_(absl::StrCat("The timeline ", path_, " lacks events: its disk can't keep up"));
    }
    text.clear();
    for (const TimelineRecord& record : records) trace_.Append(record, text);
    if (const absl::Status status = Extend(text); !status.ok()) {
      failed = true;
      warn_(absl::StrCat(status.message(), ". It ends here, and the job goes on"));
    }
  }
}

absl::Status TimelineFile::Extend(std::string& text) {
  const int64_t size = std::ssize(text);
  absl::StrAppend(&text, kClosing);
  if (WriteAt(file_.get(), text, end_)) {
    end_ += size;
    return absl::OkStatus();
  }
  absl::Status failure = SystemError("Can't write the timeline " + path_);
  // Removes the partial write, so that the file stays valid JSON.
  if (end_ > 0 && ftruncate(file_.get(), end_ + std::ssize(kClosing)) == 0) {
    WriteAt(file_.get(), kClosing, end_);
  }
  return failure;
}

}  // namespace hvd
