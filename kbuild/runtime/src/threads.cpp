// The calling thread: what torch has switched on in it, and whether it can reach torch's thread pool.
#include "runtime.h"

namespace kb::host {
namespace {

// Each tracer, dispatch mode and transform adds dispatch keys to a thread-local word of libc10's.
struct {
    void* (*find_symbol)(void* library, const char* name);  // null if the glue could not find that word
    void* library;
    const char* symbol;
    uint64 harmless;
} added_keys;

__thread const uint64* own_added_keys;

// A forked child has OpenMP's record of the forking thread's pool, but none of the pool's threads, and would wait for
// them for ever. Any other thread gets a pool of its own, so that one hands its launches to a proxy.
struct {
    unsigned long forking_thread;  // 0 unless this process is a fork
    pid_t process;
    PyThread_type_lock posted, finished;  // null until the proxy has started
    int64 count;
    Worker* worker;
    void* context;
    bool ran;
} proxy;

void serve(void*) {
    while (PyThread_acquire_lock(proxy.posted, WAIT_LOCK)) {
        proxy.ran = parallel_for(proxy.count, proxy.worker, proxy.context);
        PyThread_release_lock(proxy.finished);
    }
}

bool start_proxy() {
    PyThread_type_lock locks[] = {PyThread_allocate_lock(), PyThread_allocate_lock()};
    for (PyThread_type_lock lock : locks)
        if (!lock || !PyThread_acquire_lock(lock, NOWAIT_LOCK)) return false;
    proxy.posted = locks[0], proxy.finished = locks[1];
    if (long(PyThread_start_new_thread(serve, nullptr)) == -1) proxy.posted = nullptr;
    return proxy.posted;
}

bool ask_proxy(int64 count, Worker* worker, void* context) {
    proxy.count = count, proxy.worker = worker, proxy.context = context;
    PyThread_release_lock(proxy.posted);
    return PyThread_acquire_lock(proxy.finished, WAIT_LOCK) && proxy.ran;
}

}  // namespace

bool connect_threads() {
    PyObject* found = ask(glue.bridge, "added_keys", "()");  // kept for good
    return found && PyArg_ParseTuple(found, "KKsK", &added_keys.find_symbol, &added_keys.library, &added_keys.symbol,
                                     &added_keys.harmless);
}

bool may_be_traced() {
    const uint64*& keys = own_added_keys;
    if (!keys && added_keys.find_symbol)
        keys = static_cast<const uint64*>(added_keys.find_symbol(added_keys.library, added_keys.symbol));
    return !keys || *keys & ~added_keys.harmless;
}

PyObject* note_fork(PyObject*, PyObject* thread) {
    proxy.forking_thread = PyLong_AsUnsignedLong(thread);
    if (proxy.process != getpid()) proxy.posted = nullptr;  // the parent's proxy did not come along
    proxy.process = getpid();
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

bool has_lost_its_pool() { return proxy.forking_thread && proxy.forking_thread == PyThread_get_thread_ident(); }

bool share_out(int64& count, Worker* worker, void* context) {
    bool by_proxy = false;
    if (has_lost_its_pool()) {
        PyObject* threads = ask(glue.bridge, "thread_count", "()");  // the proxy hears of no later setting
        if (!threads) return false;
        if (int64 most = PyLong_AsLongLong(threads); count > most) count = most;
        Py_DECREF(threads);
        by_proxy = count > 1 && (proxy.posted || start_proxy());
        if (!by_proxy) count = 1;
    }
    PyThreadState* thread = PyEval_SaveThread();
    bool ran = (by_proxy ? ask_proxy : parallel_for)(count, worker, context);
    PyEval_RestoreThread(thread);
    if (!ran) PyErr_SetString(PyExc_RuntimeError, "torch's thread pool failed");
    return ran;
}

}  // namespace kb::host
