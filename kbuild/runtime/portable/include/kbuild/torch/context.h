// The state around a call: grad mode, the current device, torch's settings and its threads.
#pragma once

#include <kbuild/torch/types.h>

namespace kb::portable {

void parallel_for(int64_t begin, int64_t end, int64_t grain, void (*work)(int64_t, int64_t, const void*),
                  const void* context);

// Makes a CUDA device the current one until it is destroyed. It does nothing for other devices.
class DeviceSwitch {
  public:
    DeviceSwitch() = default;
    DeviceSwitch(const DeviceSwitch&) = delete;
    ~DeviceSwitch() { restore(); }
    void set(c10::Device device);
    void restore() noexcept;

  private:
    void* guard_ = nullptr;
};

}  // namespace kb::portable

namespace c10 {

struct GradMode {
    static bool is_enabled();
    static void set_enabled(bool enabled);
};

class AutoGradMode {
  public:
    AutoGradMode(bool enabled) { GradMode::set_enabled(enabled); }
    AutoGradMode(const AutoGradMode&) = delete;
    ~AutoGradMode() { GradMode::set_enabled(before_); }

  private:
    bool before_ = GradMode::is_enabled();
};

struct NoGradGuard : AutoGradMode {
    NoGradGuard() : AutoGradMode(false) {}
};

class DeviceGuard {
  public:
    explicit DeviceGuard(Device device) { switch_.set(device); }
    void reset_device(Device device) { switch_.set(device); }

  private:
    kb::portable::DeviceSwitch switch_;
};

class OptionalDeviceGuard {
  public:
    OptionalDeviceGuard() = default;
    explicit OptionalDeviceGuard(std::optional<Device> device) {
        if (device) switch_.set(*device);
    }
    void reset_device(Device device) { switch_.set(device); }

  private:
    kb::portable::DeviceSwitch switch_;
};

}  // namespace c10

namespace at {

struct Context {
    bool deterministicAlgorithms() const;
    bool deterministicAlgorithmsWarnOnly() const;
    void alertNotDeterministic(std::string_view caller) const;
    bool allowTF32CuBLAS() const;
    bool allowTF32CuDNN() const;
};

Context& globalContext();
bool hasCUDA();

int get_num_threads();
int get_thread_num();
void set_num_threads(int count);

namespace internal {
constexpr int64_t GRAIN_SIZE = 32768;
}

inline int64_t divup(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

// As in libtorch, these loops have one thread unless their source is compiled with OpenMP.
#ifdef _OPENMP
constexpr bool kb_has_threads = true;
#else
constexpr bool kb_has_threads = false;
#endif

template <class Work>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Work& work) {
    if (begin >= end) return;
    if (!kb_has_threads || end - begin <= grain) return void(work(begin, end));
    auto run = [](int64_t first, int64_t last, const void* context) {
        (*static_cast<const Work*>(context))(first, last);
    };
    kb::portable::parallel_for(begin, end, grain, run, &work);
}

template <class T, class Work, class Combine>
T parallel_reduce(int64_t begin, int64_t end, int64_t grain, const T identity, const Work& work,
                  const Combine& combine) {
    if (begin >= end) return identity;
    if (!kb_has_threads || end - begin <= grain || get_num_threads() == 1) return work(begin, end, identity);
    // The wrapper keeps `bool` results out of the packed vector, whose elements threads could not write apart.
    struct Part {
        T value;
    };
    std::vector<Part> parts(get_num_threads(), Part{identity});
    parallel_for(begin, end, grain,
                 [&](int64_t first, int64_t last) { parts[get_thread_num()].value = work(first, last, identity); });
    T total = identity;
    for (const Part& part : parts) total = combine(total, part.value);
    return total;
}

}  // namespace at

namespace torch {

void manual_seed(uint64_t seed);

namespace autograd {
using c10::AutoGradMode;
using c10::GradMode;
}  // namespace autograd

namespace cuda {
bool is_available();
size_t device_count();
void synchronize(int64_t device_index = -1);
}  // namespace cuda

}  // namespace torch
