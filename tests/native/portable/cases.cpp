// Built once against the portable headers and once against libtorch. test_portable.py calls both alike.
#ifdef TORCH_TARGET_VERSION
#include <torch/extension.h>
#else  // libtorch's whole header takes twice as long as these parts of it
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>
#include <torch/nn/functional/padding.h>
#include <torch/utils.h>
#endif

#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorUtils.h>
#include <pybind11/functional.h>

#include <condition_variable>
#include <future>
#include <thread>

using torch::Tensor;
using namespace torch::indexing;
using namespace pybind11::literals;
using Tensors = std::vector<Tensor>;

// Tensors.

std::string describe(const Tensor& x) {
    return c10::str(x.sizes(), x.strides(), x.dim(), ' ', x.numel(), ' ', x.storage_offset(), ' ', x.scalar_type(), ' ',
                    x.dtype(), ' ', x.element_size(), ' ', x.nbytes(), ' ', x.device(), ' ', x.device().type(), ' ',
                    int(x.get_device()), ' ', x.layout(), ' ', x.toString(), ' ', x.is_cuda(), x.is_cpu(), x.is_meta(),
                    x.is_floating_point(), x.is_complex(), x.is_contiguous(), x.requires_grad(), x.is_leaf(),
                    x.is_contiguous(at::MemoryFormat::ChannelsLast), x.is_non_overlapping_and_dense(),
                    x.suggest_memory_format(), x.sizes().vec(), x.dtype() == torch::kFloat32,
                    x.sizes() == torch::IntArrayRef({2, 3}), x.sizes() == std::vector<int64_t>{2, 3},
                    c10::isIntegralType(x.scalar_type(), false), at::promoteTypes(at::kByte, at::kChar));
}

Tensors factories(const Tensor& x) {
    auto options = torch::TensorOptions().dtype(torch::kInt32).device(torch::kCPU);
    static float memory[] = {1, 2, 3, 4, 5, 6};
    torch::manual_seed(1);
    return {torch::zeros({2, 3}),
            at::ones({2}, options),
            torch::full({2}, 7),
            torch::full({2}, 0.5, x.options()),
            torch::full({1}, (int64_t(1) << 60) + 1, torch::kInt64),
            at::full({}, true),
            torch::zeros_like(x),
            torch::empty({0, 3}, x.options()),
            torch::empty_like(x, torch::dtype(torch::kF64)).zero_(),
            torch::empty({2, 3, 4, 5}, x.options().memory_format(at::MemoryFormat::ChannelsLast)).fill_(2),
            torch::ones(3, torch::requires_grad()),
            torch::full_like(x, 3, at::kLong),
            torch::arange(5),
            torch::arange(0, 1, 0.25),
            torch::linspace(0, 1, 3),
            torch::eye(2),
            torch::rand({3}),
            torch::randn_like(x),
            torch::randint(9, {4}),
            torch::randperm(5),
            x.new_zeros({2}),
            x.new_full({2}, 3, at::kByte),
            torch::tensor({1, 2}),
            torch::tensor({{1.5, 2.0}, {3.0, 4.0}}),
            torch::tensor(2.5f),
            torch::tensor({true}),
            torch::tensor(std::vector<int64_t>{4, 5}, torch::kFloat),
            at::tensor({1, 2}),
            at::scalar_tensor(3),
            torch::from_blob(memory, {2, 3}).clone(),
            torch::from_blob(memory, {3}, {2}, at::kFloat).clone(),
            torch::zeros({1}, torch::Device("meta")),
            at::zeros({1}, at::device(at::kCPU).dtype<double>())};
}

Tensors operations(const Tensor& x) {
    Tensor copy = x.clone(), out = at::empty({0}, x.options());
    auto [largest, where] = x.max(1);
    auto [sorted, order] = at::sort(x, -1, true);
    at::cumsum_out(out, x, 1);
    copy += 1;
    copy *= x;
    copy[0][1] = 9;
    copy[1] = x[0];
    namespace F = torch::nn::functional;
    return {x + x,
            x - 1,
            2.5 - x,
            x * 2,
            x / 2,
            7 / (x + 1),
            x % 2,
            -x,
            x > 1,
            2 <= x,
            ~(x == 2) & (x != 0),
            copy,
            out,
            x.add(x, 2),
            x.sum(),
            x.sum(0),
            x.sum(at::IntArrayRef{0, 1}, true),
            x.sum(at::kDouble),
            x.to(at::kFloat).mean(1),
            largest,
            where,
            sorted,
            order,
            x.t().contiguous(),
            x.view({-1}),
            x.reshape({3, 2}),
            x.permute({1, 0}),
            x.unsqueeze(0),
            x.slice(1, 1),
            x.narrow(1, 0, 2),
            x.select(0, -1),
            x.expand({2, 2, 3}),
            x.flatten(),
            x.clamp(1, 3),
            x.clamp_min(2),
            x.pow(2),
            x.to(torch::kHalf),
            x.to(x.device(), at::kInt),
            x.to(x.dtype()),
            x.cpu(),
            x.to(x.options().dtype(at::kDouble)),
            x.toType(at::kShort),
            x.masked_fill(x > 2, -1),
            x.nonzero(),
            at::where(x > 2, x, 0),
            torch::cat({x, x}, 1),
            at::stack(x.unbind(0)),
            x.chunk(2, 1)[1],
            x.split(1)[0],
            at::mm(x, x.t()),
            at::einsum("ij->ji", {x}),
            at::div(x, 2, "floor"),
            x.repeat({1, 2}),
            x.detach(),
            F::pad(x, F::PadFuncOptions({0, 2})),
            F::pad(x, F::PadFuncOptions({1, 0}).value(3)),
            x.index({Slice(), Slice(None, None, 2)}),
            x.index({"...", None, -1}),
            x.index({x > 2}),
            x.clone().index_put_({0, Slice(1)}, 7),
            x.index_select(1, order[0]),
            x[where[0] - where[0]]};
}

// Another name for a tensor sees it resized, from C++ or from Python.
std::vector<int64_t> resized(Tensor x, const std::function<void()>& resize_in_python) {
    Tensor alias = x;
    std::vector<int64_t> seen{alias.numel()};
    x.resize_({1, 2, 3, 1, 1, 2, 1});
    seen.insert(seen.end(), {alias.numel(), alias.size(2), alias.dim(), alias.is_same(x), x.clone().is_same(x)});
    resize_in_python();
    seen.push_back(alias.numel());
    return seen;
}

double total(const Tensor& x) {
    return AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "total", [&] {
        auto rows = x.accessor<scalar_t, 2>();
        at::opmath_type<scalar_t> sum = 0;
        for (auto i : c10::irange(rows.size(0))) {
            for (int j = 0; j < rows.size(1); j++) sum += rows[i][j];
        }
        return double(sum) + sizeof(at::acc_type<scalar_t, true>) + x.packed_accessor32<scalar_t, 2>().stride(0);
    });
}

// Each thread calls an operator that takes a Scalar, while the caller holds the GIL.
Tensor in_threads(const Tensor& x) {
    Tensor y = x.clone();
    at::parallel_for(0, y.size(0), 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i++) y[i].add_(i);
    });
#pragma omp parallel for num_threads(2)
    for (int64_t i = 0; i < y.size(0); i++) y[i].mul_(2);
    std::thread([&] { y.sub_(1); }).join();
    std::async(std::launch::async, [&] { y.div_(2); }).get();
    std::mutex mutex;
    std::condition_variable changed;
    bool is_done = false;
    std::thread worker([&] {
        std::lock_guard lock(mutex);
        y.add_(5);
        is_done = true;
        changed.notify_one();
    });
    {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return is_done; });
    }
    worker.join();
    auto count = [](int64_t begin, int64_t end, int64_t start) { return start + end - begin; };
    return y + at::parallel_reduce(0, 1000, 10, int64_t(0), count, std::plus<int64_t>());
}

// These have shortcuts, which nothing may notice.
Tensors allocated(const Tensor& x) {
    return {at::empty({2}, x.options()), at::zeros({2}, x.options()), at::full({2}, 3, x.options()).fill_(4)};
}

void fail(int how, const Tensor& x) {
    Tensor other = x.to(at::kInt).t();
    at::TensorArg first(x, "x", 1), second(other, "other", 0);
    switch (how) {
        case 0: TORCH_CHECK(x.dim() == 9, "got ", x.sizes(), " of ", x.dtype()); break;
        case 1: TORCH_CHECK_VALUE(false, "a value"); break;
        case 2: TORCH_CHECK_TYPE(false, "a type"); break;
        case 3: TORCH_CHECK_INDEX(false, "an index"); break;
        case 4: AT_ERROR("plain ", 1); break;
        case 5: throw std::invalid_argument("standard");
        case 6: throw std::out_of_range("range");
        case 7: x.size(5); break;
        case 8: x.data_ptr<int>(); break;
        case 9: x.view({7}); break;
        case 10: x.select(0, 9); break;
        case 11: x.accessor<float, 3>(); break;
        case 12: x.item<float>(); break;
        case 13: (x.sum() * 1000).item<int8_t>(); break;
        case 14: AT_DISPATCH_INTEGRAL_TYPES(x.scalar_type(), "whole", [] {}); break;
        case 15: Tensor().device(); break;
        case 16: x.to(at::kByte).fill_(300); break;
        case 17:
            at::parallel_for(0, 4, 1, [](int64_t begin, int64_t) { TORCH_CHECK_VALUE(begin, "in a thread"); });
            break;
        case 18: throw std::runtime_error("run time");
        case 19: TORCH_CHECK(x.dim() == 9); break;
        case 20: throw py::value_error("of pybind11's");
        case 21: at::checkDim("f", first, 1); break;
        case 22: at::checkAllContiguous("f", {first, second}); break;
        case 23: at::checkScalarType("f", first, at::kLong); break;
        case 24: at::checkAllSameSize("f", {first, second}); break;
        case 25: at::checkAllSameType("f", {first, second}); break;
        case 26: at::checkAllSameGPU("f", {first, second}); break;
        case 27: at::Device("nowhere"); break;
    }
}

std::string caught(const Tensor& x) {
    try {
        x.select(0, 9);
    } catch (const c10::IndexError& error) {
        return error.what_without_backtrace();
    }
    return "";
}

// Operators.

std::tuple<Tensor, int64_t, std::vector<double>> everything(const Tensor& x, const std::optional<Tensor>& bias,
                                                            at::IntArrayRef sizes, at::TensorList more, double scale,
                                                            bool flag, std::string_view text,
                                                            std::optional<int64_t> count,
                                                            std::optional<at::ScalarType> dtype, at::Device device) {
    Tensor y = (bias ? x + *bias : x).reshape(sizes).to(dtype.value_or(x.scalar_type()));
    return {y, count.value_or(-1) + int64_t(text.size() + more.size()), {scale, double(flag), double(device.is_cpu())}};
}

void add_one(Tensor& x) { x.add_(1); }
Tensor twice(const Tensor& x) { return x * 2; }
void fail_in_operator(int64_t how, const Tensor& x) { fail(how, x); }

#define LIBRARY(name, library) TORCH_LIBRARY(name, library)
#define LIBRARY_FOR(name, key, library) TORCH_LIBRARY_IMPL(name, key, library)

LIBRARY(TORCH_EXTENSION_NAME, library) {
    library.def(
        "everything(Tensor x, Tensor? bias, int[] sizes, Tensor[] more, float scale, bool flag, str text, "
        "int? count=None, ScalarType? dtype=None, Device device='cpu') -> (Tensor, int, float[])");
    library.def("add_one(Tensor(a!) x) -> ()");
    library.impl("add_one", torch::kCPU, &add_one);
    library.def("twice", twice);
    library.def("fail(int how, Tensor x) -> ()", fail_in_operator);
    library.def("offset.by(int n) -> int", [by = 5](int64_t n) { return n + by; });
    library.def("blank(Tensor x) -> Tensor");
}

LIBRARY_FOR(TORCH_EXTENSION_NAME, CPU, library) {
    library.impl("everything", TORCH_FN(everything));
    library.impl("blank", [](const Tensor& x) { return at::empty({2, 0, 3}, x.options()); });
}

LIBRARY_FOR(TORCH_EXTENSION_NAME, Meta, library) {
    library.impl("blank", [](const Tensor& x) { return at::empty_like(x); });
}

// Bindings. The types are local to this file, so that pybind11 lets both builds be imported together.

namespace {

enum class Mode { Fast, Exact = 4 };
enum Flag { Low = 1, High = 2 };

struct Counter {
    explicit Counter(int start = 0) : count(start) { alive++; }
    Counter(const Counter& other) : count(other.count) { alive++; }
    virtual ~Counter() { alive--; }
    int add(int step) { return count += step; }
    int get() const { return count; }
    int count;
    Tensor weights;
    static inline int alive = 0;
};

struct Named : Counter {
    explicit Named(std::string name) : Counter(7), name(std::move(name)) {}
    std::string name;
    Counter inner;
};

std::string pick(int64_t) { return "int"; }
std::string pick(double) { return "float"; }
std::string pick(const Tensor&) { return "tensor"; }

}  // namespace

// on_cuda.cu has this class too, but does not bind it.
struct Shared {
    int value;
};

template <class T>
T echo(T value) {
    return value;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.doc() = "The cases.";
    m.attr("LIMIT") = 12;
    m.def("describe", &describe).def("factories", factories).def("operations", operations).def("resized", resized);
    m.def("total", total, "Adds up.").def("in_threads", in_threads).def("fail", fail).def("caught", caught);
    m.def("size", [](const Tensor& x, int dim) { return std::pair(x.size(dim), x.stride(dim)); });
    m.def("items",
          [](const Tensor& x) { return std::tuple(x.item(), x.item<float>(), x.item<bool>(), x.item().toLong()); });
    m.def("undefined", [] { return std::tuple(Tensor(), Tensor().defined(), Tensor().numel(), Tensor().is_cuda()); });
    m.def("is_tracked", [](const Tensor& x) {
        bool before = (x * 2).requires_grad();
        torch::NoGradGuard guard;
        return std::tuple(before, (x * 2).requires_grad(), at::GradMode::is_enabled());
    });
    m.def(
        "gradient",
        [](Tensor x) {
            Tensor leaf = x.clone().set_requires_grad(true);
            (leaf * leaf).sum().backward();
            return leaf.grad();
        },
        py::call_guard<py::gil_scoped_release>());
    m.def("is_deterministic", [] { return at::globalContext().deterministicAlgorithms(); });
    m.def("allocated", allocated).def("listed", [] { return torch::tensor({{1.5, 2.0}, {3.0, 4.0}}); });
    m.def("log", [](int level) {
        int before = std::exchange(FLAGS_caffe2_log_level, level);
        LOG(INFO) << "told " << 1;
        LOG(WARNING) << "warned";
        return std::exchange(FLAGS_caffe2_log_level, before) + before;
    });
    m.def("released", twice, py::call_guard<py::gil_scoped_release>());

    m.def("int32", echo<int>).def("uint8", echo<uint8_t>).def("uint64", echo<uint64_t>).def("float32", echo<float>);
    m.def("boolean", echo<bool>)
        .def("text", echo<std::string>)
        .def("tensor", echo<Tensor>);
    m.def("dtype", echo<at::ScalarType>).def("device", echo<at::Device>).def("format", echo<at::MemoryFormat>);
    m.def("sizes", [](at::IntArrayRef sizes) { return sizes.vec(); });
    m.def("c_text", [](const char* text) { return text; });
    m.def("optional", echo<c10::optional<Tensor>>).def("lists", echo<std::vector<std::vector<int>>>);
    m.def("array", echo<std::array<float, 2>>)
        .def("pair", echo<std::pair<int, std::string>>)
        .def("set", echo<std::set<int>>);
    m.def("mapping", echo<std::map<std::string, Tensors>>).def("variant", echo<std::variant<int, double, std::string>>);
    m.def("objects", [](py::dict table, py::list items, py::object call) {
        for (auto [key, value] : table) items.append(py::make_tuple(key, value.cast<int>() + 1));
        table["size"] = items.size();
        return py::make_tuple(table, call(items, "reverse"_a = true), py::isinstance<py::list>(items), py::none());
    });
    m.def(
        "named", [](int a, double b, std::optional<int> c, bool d) { return std::tuple(a, b, c, d); }, py::arg("a"),
        "b"_a = 1.5, py::arg("c") = py::none(), py::kw_only(), py::arg("d") = false);
    m.def("strict", echo<int>, py::arg("x").noconvert());
    m.def("pick", py::overload_cast<int64_t>(pick)).def("pick", py::overload_cast<double>(pick));
    m.def("pick", py::overload_cast<const Tensor&>(pick));
    m.def_submodule("inner").def("answer", [] { return 42; });

    py::enum_<Mode>(m, "Mode").value("Fast", Mode::Fast).value("Exact", Mode::Exact);
    py::enum_<Flag>(m, "Flag", py::arithmetic()).value("Low", Low).value("High", High).export_values();
    m.def("mode", echo<Mode>, py::arg("mode") = Mode::Exact);

    py::class_<Counter, std::shared_ptr<Counter>>(m, "Counter")
        .def(py::init<>())
        .def(py::init<int>(), py::arg("start"))
        .def(py::init([](const std::string& text) { return new Counter(int(text.size())); }))
        .def("add", &Counter::add, py::arg("step") = 1)
        .def("__repr__", [](const Counter& self) { return "Counter(" + std::to_string(self.get()) + ")"; })
        .def("itself", [](Counter& self) -> Counter& { return self; })
        .def_readwrite("weights", &Counter::weights)
        .def_property_readonly("count", &Counter::get)
        .def_static("alive", [] { return Counter::alive; });
    py::class_<Named, Counter, std::shared_ptr<Named>>(m, "Named")
        .def(py::init<std::string>())
        .def_readonly("name", &Named::name)
        .def_readwrite("inner", &Named::inner);
    py::class_<Shared>(m, "Shared").def(py::init<int>()).def_readonly("value", &Shared::value);
    m.def("count_of", [](const Counter* counter) { return counter ? counter->get() : -1; });
    m.def("copied", [](Counter counter) { return counter.add(1), counter; });
    m.def("shared", echo<std::shared_ptr<Counter>>);
    m.def("as_base", []() -> std::shared_ptr<Counter> { return std::make_shared<Named>("made"); });
}
