// `LOG(INFO) << ...` and its kin, which obey torch's level.
#pragma once

#include <sstream>

namespace kb::portable {

int& log_level();

// Collects what follows with `<<`, and prints it at the end of the statement.
struct LogLine {
    enum Severity { kb_INFO, kb_WARNING, kb_ERROR };

    LogLine(Severity severity, const char* file, int line) : severity(severity), file(file), line(line) {}
    ~LogLine();
    std::ostream& stream() { return text; }

    Severity severity;
    const char* file;
    int line;
    std::ostringstream text;
};

}  // namespace kb::portable

#define FLAGS_caffe2_log_level (::kb::portable::log_level())
#define LOG(severity) ::kb::portable::LogLine(::kb::portable::LogLine::kb_##severity, __FILE__, __LINE__).stream()
