#include "launcher/supervisor/outputs.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "launcher/system/child.h"
#include "launcher/system/frames.h"
#include "platform/status_macros.h"

namespace hvd::launcher {
namespace {

// FIONREAD counts only the first 4 KiB of what a terminal holds.
constexpr int kTerminalCapacity = 128 << 10;

void SetWindow(const Fd& terminal, const wire::WindowSize& window) {
  const winsize size{.ws_row = static_cast<uint16_t>(window.rows()),
                     .ws_col = static_cast<uint16_t>(window.columns())};
  ioctl(terminal.get(), TIOCSWINSZ, &size);  // Does nothing to a pipe.
}

// A terminal that passes bytes on unchanged. Empty if the system has none to spare.
std::optional<Pipe> MakeTerminal(const wire::WindowSize& window) {
  Fd master(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC | O_NONBLOCK));
  std::array<char, 64> name{};
  if (!master.valid() || grantpt(master.get()) != 0 || unlockpt(master.get()) != 0 ||
      ptsname_r(master.get(), name.data(), name.size()) != 0) {
    return std::nullopt;
  }
  Fd slave(open(name.data(), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios modes{};
  if (tcgetattr(slave.get(), &modes) != 0) return std::nullopt;
  modes.c_oflag &= ~OPOST;
  tcsetattr(slave.get(), TCSANOW, &modes);
  SetWindow(master, window);
  return Pipe{std::move(master), std::move(slave)};
}

}  // namespace

absl::StatusOr<Fd> Outputs::Open(int64_t worker, Stream stream, const wire::WindowSize* window) {
  std::erase_if(outputs_, [](const Output& output) { return !output.watch; });
  std::optional<Pipe> ends = window ? MakeTerminal(*window) : std::nullopt;
  if (!ends) {
    HVD_ASSIGN_OR_RETURN(ends, MakePipe());
  }
  Output& output = outputs_.emplace_back();
  output.worker = worker;
  output.stream = stream;
  output.reader = std::move(ends->reader);
  output.watch.emplace(loop_, output.reader.get(), [this, &output] { Relay(output); });
  return std::move(ends->writer);
}

void Outputs::Resize(const wire::WindowSize& window) const {
  for (const Output& output : outputs_) SetWindow(output.reader, window);
}

void Outputs::Drain() {
  for (Output& output : outputs_) {
    int left = kTerminalCapacity;
    if (!isatty(output.reader.get())) ioctl(output.reader.get(), FIONREAD, &left);
    for (size_t length = 1; left > 0 && length > 0 && output.watch;
         left -= static_cast<int>(length)) {
      length = Relay(output);
    }
  }
}

void Outputs::Say(int64_t worker, absl::string_view line) const {
  Send(worker, wire::Event::Output::STDERR, absl::StrCat(line, "\n"));
}

size_t Outputs::Relay(Output& output) {
  std::string text;
  if (!ReadSome(output.reader, text)) output.watch.reset();
  const size_t length = text.size();
  if (output.worker == kAgentWorker) {
    text.insert(0, output.unfinished_line);
    const size_t whole = output.watch ? text.rfind('\n') + 1 : text.size();
    output.unfinished_line = text.substr(whole);
    text.resize(whole);
  }
  if (!text.empty()) Send(output.worker, output.stream, text);
  return length;
}

void Outputs::Send(int64_t worker, Stream stream, const std::string& text) const {
  wire::Event event;
  event.mutable_output()->set_worker(worker);
  event.mutable_output()->set_stream(stream);
  event.mutable_output()->set_text(text);
  send_(event);
}

}  // namespace hvd::launcher
