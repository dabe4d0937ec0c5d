// torch's exceptions, and the macros that check, assert and warn.
#pragma once

#include <torch/headeronly/macros/Macros.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>

// libtorch catches exceptions by the names of their types, so these must not be declared in `c10` itself.
namespace kb::portable {

// Each stands for a Python exception.
enum class ErrorKind { Runtime, Value, Type, Index, NotImplemented, OutOfMemory, Accelerator };

class Error : public std::exception {
  public:
    Error(ErrorKind kind, std::string message) : kind(kind), message_(std::move(message)) {}
    const char* what() const noexcept override { return message_.c_str(); }
    const char* what_without_backtrace() const noexcept { return message_.c_str(); }
    const std::string& msg() const { return message_; }

    ErrorKind kind;
    std::shared_ptr<void> raised;  // the Python exception that this stands for, if there was one

  private:
    std::string message_;
};

template <ErrorKind>
class ErrorOf : public Error {
  public:
    explicit ErrorOf(const Error& error) : Error(error) {}
};

[[noreturn]] void fail(ErrorKind kind, const std::string& message);
void warn(const char* function, const char* file, uint32_t line, const std::string& message);

}  // namespace kb::portable

namespace c10 {

using Error = kb::portable::Error;
using ValueError = kb::portable::ErrorOf<kb::portable::ErrorKind::Value>;
using TypeError = kb::portable::ErrorOf<kb::portable::ErrorKind::Type>;
using IndexError = kb::portable::ErrorOf<kb::portable::ErrorKind::Index>;
using NotImplementedError = kb::portable::ErrorOf<kb::portable::ErrorKind::NotImplemented>;
using OutOfMemoryError = kb::portable::ErrorOf<kb::portable::ErrorKind::OutOfMemory>;

template <class T, class Allocator, template <class, class> class Sequence,
          class = typename Sequence<T, Allocator>::allocator_type,
          class = decltype(std::declval<Sequence<T, Allocator>&>().emplace_back())>
std::ostream& operator<<(std::ostream& out, const Sequence<T, Allocator>& items) {
    const char* separator = "";
    for (const auto& item : items) {
        out << separator << item;
        separator = " ";
    }
    return out;
}

template <class... Parts>
std::string str(const Parts&... parts) {
    std::ostringstream text;
    (void)(text << ... << parts);
    return text.str();
}

}  // namespace c10

namespace kb::portable {

// A string literal decays here, so that one instance serves messages of every length.
template <class T>
using MessagePart = std::conditional_t<std::is_array_v<T>, const char*, const T&>;

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail_with(ErrorKind kind, const char* otherwise, Parts... parts) {
    fail(kind, sizeof...(Parts) ? c10::str(parts...) : otherwise);
}

template <class... Parts>
[[noreturn]] void fail_check(ErrorKind kind, const char* otherwise, const Parts&... parts) {
    fail_with<MessagePart<Parts>...>(kind, otherwise, parts...);
}

// Collects what follows a failed comparison with `<<`, and throws at the end of the statement.
struct FailedComparison {
    std::ostringstream text;
    ~FailedComparison() noexcept(false) { fail(ErrorKind::Runtime, text.str()); }
};

}  // namespace kb::portable

// These are bare `if` statements, as torch's are: many sources leave out the semicolon after them.
#define KB_CHECK(kind, condition, ...)                                                                         \
    if (__builtin_expect(!(condition), 0)) {                                                                   \
        ::kb::portable::fail_check(::kb::portable::ErrorKind::kind,                                            \
                                   "Expected " #condition " to be true, but got false.  (Could this error "    \
                                   "message be improved?  If so, please report an enhancement request to "     \
                                   "PyTorch.)",                                                                \
                                   ##__VA_ARGS__);                                                             \
    }
#define TORCH_CHECK(condition, ...) KB_CHECK(Runtime, condition, ##__VA_ARGS__)
#define TORCH_CHECK_VALUE(condition, ...) KB_CHECK(Value, condition, ##__VA_ARGS__)
#define TORCH_CHECK_TYPE(condition, ...) KB_CHECK(Type, condition, ##__VA_ARGS__)
#define TORCH_CHECK_INDEX(condition, ...) KB_CHECK(Index, condition, ##__VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED(condition, ...) KB_CHECK(NotImplemented, condition, ##__VA_ARGS__)
#define TORCH_CHECK_ARG(condition, position, ...) \
    TORCH_CHECK(condition, "invalid argument ", position, ": ", __VA_ARGS__)
#define TORCH_INTERNAL_ASSERT(condition, ...)                                                                \
    TORCH_CHECK(condition,                                                                                   \
                #condition " INTERNAL ASSERT FAILED at " C10_STRINGIZE(__FILE__) ":" C10_STRINGIZE(__LINE__) \
                ", please report a bug to PyTorch. ",                                                        \
                ##__VA_ARGS__)
#ifdef NDEBUG
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...) \
    while (false) TORCH_INTERNAL_ASSERT(__VA_ARGS__)
#else
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...) TORCH_INTERNAL_ASSERT(__VA_ARGS__)
#endif
#define AT_ASSERT(...)                     \
    do {                                   \
        TORCH_INTERNAL_ASSERT(__VA_ARGS__) \
    } while (false)
#define AT_ASSERTM(...) AT_ASSERT(__VA_ARGS__)
#define AT_ERROR(...) ::kb::portable::fail_check(::kb::portable::ErrorKind::Runtime, "", ##__VA_ARGS__)
#define C10_THROW_ERROR(type, message) throw ::c10::type(::c10::Error(KB_KIND_OF_##type, message))
#define KB_KIND_OF_Error ::kb::portable::ErrorKind::Runtime
#define KB_KIND_OF_ValueError ::kb::portable::ErrorKind::Value
#define KB_KIND_OF_TypeError ::kb::portable::ErrorKind::Type
#define KB_KIND_OF_IndexError ::kb::portable::ErrorKind::Index
#define KB_KIND_OF_NotImplementedError ::kb::portable::ErrorKind::NotImplemented

#define KB_CHECK_COMPARISON(left, op, right)                                                                       \
    while (!((left)op(right)))                                                                                     \
    ::kb::portable::FailedComparison().text << "Check failed: " #left " " #op " " #right " (" << (left) << " vs. " \
                                            << (right) << "). "
#define TORCH_CHECK_EQ(left, right) KB_CHECK_COMPARISON(left, ==, right)
#define TORCH_CHECK_NE(left, right) KB_CHECK_COMPARISON(left, !=, right)
#define TORCH_CHECK_LE(left, right) KB_CHECK_COMPARISON(left, <=, right)
#define TORCH_CHECK_LT(left, right) KB_CHECK_COMPARISON(left, <, right)
#define TORCH_CHECK_GE(left, right) KB_CHECK_COMPARISON(left, >=, right)
#define TORCH_CHECK_GT(left, right) KB_CHECK_COMPARISON(left, >, right)

#define TORCH_WARN(...) ::kb::portable::warn(__func__, __FILE__, __LINE__, ::c10::str(__VA_ARGS__));
#define TORCH_WARN_ONCE(...)                                     \
    {                                                            \
        [[maybe_unused]] static const bool kb_has_warned = [&] { \
            TORCH_WARN(__VA_ARGS__)                              \
            return true;                                         \
        }();                                                     \
    }
