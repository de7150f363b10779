#include "daemon/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace hvd {

static_assert(static_cast<int>(LogLevel::kFatal) == spdlog::level::critical);

Log::Log(const std::string& host, LogLevel least, bool with_time)
    : logger_(std::make_shared<spdlog::logger>(host,
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  logger_->set_level(static_cast<spdlog::level::level_enum>(least));
  logger_->set_pattern(with_time ? "[%Y-%m-%d %T.%e] [hvd %n] %l: %v" : "[hvd %n] %l: %v");
}

void Log::Write(LogLevel level, const std::string& message) const {
  logger_->log(static_cast<spdlog::level::level_enum>(level), spdlog::string_view_t(message));
}

}  // namespace hvd
