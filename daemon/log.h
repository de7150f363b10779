#ifndef HVD_DAEMON_LOG_H_
#define HVD_DAEMON_LOG_H_

#include <memory>
#include <string>

namespace spdlog {
class logger;
}

namespace hvd {

enum class LogLevel { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

// The agent's messages, on standard error. Thread-safe, and copies share their logger.
class Log {
 public:
  Log(const std::string& host, LogLevel least, bool with_time);

  void Write(LogLevel level, const std::string& message) const;

 private:
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_LOG_H_
