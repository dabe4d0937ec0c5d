// Warnings, the log, and exceptions on their way between C++, torch and Python.
#include "internal.h"

namespace kb::portable {

void fail(ErrorKind kind, const std::string& message) { throw_as_its_kind(Error(kind, message)); }

void throw_as_its_kind(const Error& error) {
    switch (error.kind) {
        case ErrorKind::Value: throw c10::ValueError(error);
        case ErrorKind::Type: throw c10::TypeError(error);
        case ErrorKind::Index: throw c10::IndexError(error);
        case ErrorKind::NotImplemented: throw c10::NotImplementedError(error);
        case ErrorKind::OutOfMemory: throw c10::OutOfMemoryError(error);
        default: throw error;
    }
}

void warn(const char* function, const char* file, uint32_t line, const std::string& message) {
    aoti_torch_warn(function, file, line, message.c_str());
}

int& log_level() {
    static int own = LogLine::kb_WARNING;  // for a torch that lacks this private name
    static void* const torchs = find_in_torch("FLAGS_caffe2_log_level");
    return torchs ? *static_cast<int*>(torchs) : own;
}

LogLine::~LogLine() {
    if (severity < log_level()) return;
    timespec now;
    tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    const char* slash = strrchr(file, '/');
    fprintf(stderr, "[%c%d%02d %02d:%02d:%02d.%09ld %s:%d] %s\n", "IWE"[severity], local.tm_mon + 1, local.tm_mday,
            local.tm_hour, local.tm_min, local.tm_sec, now.tv_nsec, slash ? slash + 1 : file, line, text.str().c_str());
}

using Reason = const char*();

static Reason* reason_from_torch() { return find_in_torch<Reason>("torch_exception_get_what_without_backtrace"); }

// Stands in front of std::cerr's buffer, and passes on all but the reasons for this library's own failed attempts.
class ReasonCatcher : public std::streambuf {
  public:
    ReasonCatcher() : next_(std::cerr.rdbuf()) { std::cerr.rdbuf(this); }
    static inline thread_local std::string reason = "a function of torch's stable ABI has failed";

  private:
    std::streamsize xsputn(const char* data, std::streamsize size) override {
        constexpr std::string_view mark = "Exception in aoti_torch: ";
        std::string_view text(data, size);
        size_t start = Listening::count ? text.find(mark) : text.npos;
        if (start == text.npos) return next_->sputn(data, size);
        text.remove_prefix(start + mark.size());
        reason = text.substr(0, std::min(text.find("\nException raised from"), text.rfind('\n')));
        return size;
    }
    int overflow(int letter) override { return letter == EOF ? 0 : next_->sputc(letter); }
    int sync() override { return next_->pubsync(); }

    std::streambuf* next_;
};

// It runs before the sources' own initialisers, which may register operators.
__attribute__((constructor(101))) static void start_listening() {
    Listening::is_needed = !reason_from_torch() && std::cerr.rdbuf();
    if (Listening::is_needed) new ReasonCatcher;
}

void fail_in_torch() {
    Reason* ask = reason_from_torch();
    std::string reason = ask ? ask() : ReasonCatcher::reason;
    fail(reason.rfind("CUDA out of memory", 0) == 0 ? ErrorKind::OutOfMemory : ErrorKind::Runtime, reason);
}

void fail_with_python(const py::error_already_set& pending) {
    py::handle raised = static_cast<PyObject*>(pending.raised.get());
    Error error(static_cast<ErrorKind>(bridge("error_kind")(raised).cast<int>()), py::str(raised));
    error.raised = pending.raised;
    throw_as_its_kind(error);
}

static void raise_again(const std::shared_ptr<void>& raised) {
    auto* value = static_cast<PyObject*>(raised.get());
    PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(value)), value);
}

static void raise(PyObject* type, const char* message) {
    if (PyObject* text = PyUnicode_DecodeUTF8(message, strlen(message), "replace")) {
        PyErr_SetObject(type, text);
        Py_DecRef(text);
    }
}

void raise_in_python() {
    try {
        throw;
    } catch (const py::error_already_set& error) {
        error.restore();
    } catch (const py::builtin_exception& error) {
        raise(error.type, error.what());
    } catch (const Error& error) {
        if (error.raised) return raise_again(error.raised);
        try {
            py::object message = py::detail::own(PyBytes_FromString(error.what()));
            raise_again(shared_reference(bridge("new_error")(static_cast<int>(error.kind), message)));
        } catch (const py::error_already_set& other) {
            other.restore();
        }
    } catch (const std::bad_alloc& error) {
        raise(PyExc_MemoryError, error.what());
    } catch (const std::exception& error) {
        PyObject* type = PyExc_RuntimeError;
        if (dynamic_cast<const std::out_of_range*>(&error)) type = PyExc_IndexError;
        if (dynamic_cast<const std::overflow_error*>(&error)) type = PyExc_OverflowError;
        if (dynamic_cast<const std::invalid_argument*>(&error) || dynamic_cast<const std::domain_error*>(&error) ||
            dynamic_cast<const std::length_error*>(&error) || dynamic_cast<const std::range_error*>(&error))
            type = PyExc_ValueError;
        raise(type, error.what());
    } catch (abi::__forced_unwind&) {
        throw;  // which is how Python ends a daemon thread at exit
    } catch (...) {
        raise(PyExc_RuntimeError, "Caught an unknown exception!");
    }
}

// torch turns an operator's exception into ValueError and the like only if it has one of libtorch's own types, which
// the stable ABI cannot make. They all share c10::Error's layout and constructor. If a later torch lacks these names,
// the exception goes on as it is, and becomes a RuntimeError with the same message.
void throw_as_libtorch(const Error& error) {
    static const char* const type_names[] = {
        "_ZTIN3c105ErrorE",       "_ZTIN3c1010ValueErrorE",          "_ZTIN3c109TypeErrorE",
        "_ZTIN3c1010IndexErrorE", "_ZTIN3c1019NotImplementedErrorE", "_ZTIN3c1016OutOfMemoryErrorE",
        "_ZTIN3c105ErrorE"};
    using Construct = void(void* self, std::string message, std::shared_ptr<void> backtrace, const void* caller);
    constexpr size_t room = 4096;  // many times its size
    auto* construct = find_in_torch<Construct>(
        "_ZN3c105ErrorC1ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESt10shared_ptrIKNS_9LazyValueIS6_EEEPKv");
    auto* type = find_in_torch<std::type_info>(type_names[static_cast<int>(error.kind)]);
    if (!construct || !type) return;
    void* thrown = abi::__cxa_allocate_exception(room);
    construct(thrown, error.msg(), nullptr, nullptr);
    abi::__cxa_throw(thrown, type, [](void* self) { static_cast<std::exception*>(self)->~exception(); });
}

}  // namespace kb::portable

namespace pybind11 {

error_already_set::error_already_set() {
    PyObject *type, *value, *traceback;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, "Python has no exception pending");
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    raised = kb::portable::shared_reference(value);
    if (PyObject* name = PyObject_GetAttrString(type, "__name__")) {
        if (PyObject* text = PyUnicode_FromFormat("%U: %S", name, value)) {
            if (const char* utf8 = PyUnicode_AsUTF8AndSize(text, nullptr)) message_ = utf8;
            Py_DecRef(text);
        }
        Py_DecRef(name);
    }
    PyErr_Clear();
    for (PyObject* part : {type, value, traceback}) Py_DecRef(part);
}

bool error_already_set::matches(handle type) const {
    return PyErr_GivenExceptionMatches(static_cast<PyObject*>(raised.get()), type.ptr());
}

void error_already_set::restore() const { kb::portable::raise_again(raised); }

}  // namespace pybind11
