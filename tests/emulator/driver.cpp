// The emulated GPU as the runtime meets it: CUDA's driver API, and a DLPack table by which every tensor is on it.
#include <dlfcn.h>
#include <dlpack.h>
#include <kbuild/common/half.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <map>

#include "memory.h"

namespace emulator {

unsigned short to_half(double value) { return kb::half::from(value).bits; }
unsigned short to_bfloat16(float value) { return kb::bfloat16::from(value).bits; }
unsigned char to_e4m3(float value) { return kb::float8_e4m3fn::from(value).bits; }
float from_half(unsigned short bits) { return kb::to_float(kb::half{bits}); }

namespace {

enum Status { success, invalid_value, invalid_image = 200, not_found = 500, launch_failed = 719 };

kb::dlpack::ExchangeApi torch_table, own_table;
struct Lent {
    int item_size;
    int64_t bytes;  // from its first element to the end of its last
};

std::map<const char*, Lent> lent;  // the tensors that the runtime has seen, by their addresses
std::string launched;
unsigned seed;
int context;

enum Attribute { max_threads_per_block, static_shared_bytes, max_dynamic_shared_bytes = 8 };  // of a kernel
std::map<const Kernel*, size_t> opted_in;  // the bytes of dynamic shared memory that each has asked for

size_t allowed_shared_bytes(const Kernel* function) {
    auto found = opted_in.find(function);
    return found == opted_in.end() ? default_shared_bytes : found->second;
}

int lend_tensor(void* object, kb::dlpack::Tensor* tensor) {
    if (int status = torch_table.dltensor_from_py_object_no_sync(object, tensor)) return status;
    if (tensor->device_type == kb::dlpack::cpu) tensor->device_type = kb::dlpack::cuda, tensor->device_id = 0;
    int64_t elements = 1;
    for (int dimension = 0; dimension < tensor->ndim; dimension++)
        elements += (tensor->shape[dimension] - 1) * tensor->strides[dimension];
    if (!tensor->data) return 0;
    const char* start = tensor->data + tensor->byte_offset;
    Lent fresh = lent[start] = {tensor->bits / 8, elements * tensor->bits / 8};
    for (auto other = lent.upper_bound(start); other != lent.end() && other->first < start + fresh.bytes;)
        other = other->second.item_size == fresh.item_size ? std::next(other) : lent.erase(other);  // it was freed
    return 0;
}

// A plain function may take several launches, of which each starts further into its tensors.
const Lent* holder_of(const kb::View& view) {
    if (view.rank < 0 || view.rank > kb::max_rank) return nullptr;
    for (auto later = lent.upper_bound(view.data); later != lent.begin();) {
        auto& [start, tensor] = *--later;
        if (view.data == start || (view.slot > 0 && view.data < start + tensor.bytes)) return &tensor;
    }
    return nullptr;
}

Tensor range_of(char* start, int64_t bytes) { return {{start, {bytes}, {1}, 1}, 1}; }

// A View may lie anywhere in a struct, and is told by the address that it starts with.
std::vector<Tensor> tensors_among(const Kernel& kernel, void** parameters) {
    if (!strcmp(kernel.symbol, "kb_fold_replicas")) {
        auto& replicas = *static_cast<kb::Replicas*>(parameters[0]);
        return {range_of(replicas.tensor, replicas.scalars * replicas.scalar_size),
                range_of(replicas.first, replicas.count * replicas.pitch)};
    }
    std::vector<Tensor> tensors;
    for (int index = 0; kernel.parameter_sizes[index]; index++) {
        size_t size = kernel.parameter_sizes[index];
        if (!strncmp(kernel.symbol, "bundled_", 8) && !kernel.parameter_sizes[index + 1]) {
            for (char** word = static_cast<char**>(parameters[index]); size; word++, size -= sizeof *word)
                if (lent.count(*word)) tensors.push_back(range_of(*word, lent[*word].bytes));
        }
        for (size_t offset = 0; offset + sizeof(kb::View) <= size; offset += alignof(kb::View)) {
            kb::View view;
            memcpy(&view, static_cast<char*>(parameters[index]) + offset, sizeof view);
            const Lent* known = holder_of(view);
            if (!known || std::count(view.size, view.size + kb::max_rank, 0)) continue;
            constexpr int last = kb::max_rank - 1;
            bool has_replicas = view.rank <= last && view.size[last] > 1;
            tensors.push_back(has_replicas ? range_of(view.data, view.size[last] * view.stride[last]) : Tensor{view, known->item_size});
        }
    }
    return tensors;
}

Status refuse(Status status, const char* reason) {
    snprintf(failure, sizeof failure, "%s", reason);
    return status;
}

}  // namespace

extern "C" {

// For the tests.

const void* emulator_exchange_table(const kb::dlpack::ExchangeApi* table) {
    while (table->major != kb::dlpack::major_version) table = table->prev_api;
    own_table = torch_table = *table;
    own_table.dltensor_from_py_object_no_sync = lend_tensor;
    own_table.current_work_stream = [](int32_t, int32_t, void** stream) { return *stream = nullptr, 0; };
    return &own_table;
}

void emulator_seed(unsigned new_seed) { seed = new_seed; }

// The symbols of the kernels that have run since the last call.
const char* emulator_take_launches() {
    static std::string taken;
    return (taken = std::exchange(launched, {})).c_str();
}

// For the runtime.

int cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return *memory = pin(bytes), success; }
int cuInit(unsigned) { return success; }
int cuKernelGetFunction(const Kernel** function, const Kernel* found) { return *function = found, success; }
int cuDriverGetVersion(int* version) { return *version = 13000, success; }
int cuDevicePrimaryCtxRetain(void** found, int) { return *found = &context, success; }
int cuCtxGetCurrent(void** found) { return *found = &context, success; }
int cuCtxGetDevice(int* device) { return *device = 0, success; }
int cuCtxPushCurrent_v2(void*) { return success; }
int cuCtxPopCurrent_v2(void** found) { return *found = &context, success; }
int cuThreadExchangeStreamCaptureMode(int*) { return success; }
int cuGetErrorName(int, const char** name) { return *name = "emulated", success; }
int cuGetErrorString(int, const char** text) { return *text = failure, success; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const Kernel*, int, size_t) {
    return *blocks = 2, success;
}

int cuKernelGetAttribute(int* value, int attribute, const Kernel* function, int) {
    if (attribute == max_threads_per_block) return *value = function->most_threads, success;
    if (attribute == static_shared_bytes) return *value = 0, success;  // no kernel is known to own a static variable
    if (attribute == max_dynamic_shared_bytes) return *value = allowed_shared_bytes(function), success;
    return refuse(invalid_value, "that attribute is not emulated");
}

int cuKernelSetAttribute(int attribute, int value, const Kernel* function, int) {
    if (attribute != max_dynamic_shared_bytes) return refuse(invalid_value, "that attribute is not emulated");
    if (size_t(value) > most_shared_bytes) return refuse(invalid_value, "invalid argument");
    return opted_in[function] = value, success;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int max_shared_bytes_on_request = 97;
    if (attribute == max_shared_bytes_on_request) return *value = most_shared_bytes, success;
    return refuse(invalid_value, "that attribute is not emulated");
}

// nvcc.py's fatbin is a header and a shared library.
int cuLibraryLoadData(void** library, const char* fatbin, void*, void*, unsigned, void*, void*, unsigned) {
    struct Header {
        uint32_t magic;
        uint16_t version, size;
        uint64_t content_size;
    } header;
    memcpy(&header, fatbin, sizeof header);
    int file = memfd_create("kernels", MFD_CLOEXEC);  // stays open, as the dynamic linker knows a library by its path
    if (write(file, fatbin + header.size, header.content_size) < 0) return refuse(invalid_image, strerror(errno));
    *library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW | RTLD_DEEPBIND);
    return *library ? success : refuse(invalid_image, dlerror());
}

int cuLibraryGetKernel(const Kernel** function, void* library, const char* symbol) {
    for (*function = static_cast<const Kernel*>(dlsym(library, "emulated_kernels")); (*function)->symbol; ++*function)
        if (!strcmp((*function)->symbol, symbol)) return success;
    return refuse(not_found, "the library has no such kernel");
}

int cuLaunchKernel(const Kernel* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void*, void** given, void**) {
    uint64_t block_threads = uint64_t(block_x) * block_y * block_z;
    bool grid_fits = grid_x && grid_y && grid_z && grid_x <= INT32_MAX && grid_y <= UINT16_MAX && grid_z <= UINT16_MAX;
    bool block_fits = block_threads && block_threads <= uint64_t(function->most_threads) && block_z <= 64;
    bool memory_fits = shared_bytes <= allowed_shared_bytes(function);
    if (!grid_fits || !block_fits || !memory_fits) return refuse(invalid_value, "invalid argument");
    launched.append(function->symbol).append(" ");
    map_memory(tensors_among(*function, given), shared_bytes);
    kernel = function, parameters = given, finds_races = true;
    bool ran = run_grid({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, seed);
    kernel = nullptr;
    return ran ? success : launch_failed;
}

}  // extern "C"
}  // namespace emulator
