// Types, and the members that built-in types have.
// library.py finds declarations by layout: each starts in the first column, and its other lines do not.

struct Optional<T>
{
    T value;
    bool hasValue;
}

struct DifferentialPair<T : IDifferentiable> : IDifferentiable
{
    typealias Differential = DifferentialPair<T.Differential>;
    typealias DifferentialElementType = T.Differential;
    T p;
    T.Differential d;
    property T v { get { return p; } }
    T getPrimal() { return p; }
    T.Differential getDifferential() { return d; }
}

DifferentialPair<T> diffPair<T : IDifferentiable>(T primal) { return { primal }; }
DifferentialPair<T> diffPair<T : IDifferentiable>(T primal, T.Differential derivative) { return { primal, derivative }; }
void updatePrimal<T : IDifferentiable>(inout DifferentialPair<T> pair, T primal) { pair.p = primal; }
void updateDiff<T : IDifferentiable>(inout DifferentialPair<T> pair, T.Differential derivative) { pair.d = derivative; }
void updatePair<T : IDifferentiable>(inout DifferentialPair<T> pair, T primal, T.Differential derivative) { pair = { primal, derivative }; }
T detach<T>(T value) { return no_diff value; }

// Modules that serve shaders too mention these in code that no kernel reaches. Python cannot pass one.
struct StructuredBuffer<T>
{
    private T* elements;
    __subscript(uint index) -> T { get { return elements[index]; } }
    T Load(uint index) { return elements[index]; }
}

struct RWStructuredBuffer<T>
{
    private T* elements;
    __subscript(uint index) -> T { [nonmutating] ref { return elements[index]; } }
    T Load(uint index) { return elements[index]; }
}

struct RaytracingAccelerationStructure
{
    private uint64_t handle;
}

enum Access : uint64_t { ReadWrite, Read, Immutable }
enum AddressSpace : uint64_t { Device, GroupShared }
T loadAligned<let Alignment : int, T>(T* pointer) { return *pointer; }
void storeAligned<let Alignment : int, T>(T* pointer, T value) { *pointer = value; }

void unused<T>(T value) { (void)value; }
void unmodified<T>(inout T value) { (void)value; }
T __realCast<T : __BuiltinRealType, U : __BuiltinRealType>(U value) { return T(value); }
T __intCast<T : __BuiltinType, U : __BuiltinType>(U value) { return T(value); }
T floatCast<T : IFloat, U : IFloat>(U value) { return T(value); }
T __slang_noop_cast<T, U>(U value) { return bit_cast<T>(value); }

[Differentiable] Array<T, N> makeArrayFromElement<T, let N : int>(const T element)
{
    Array<T, N> filled;
    for (int i = 0; i < N; i++)
        filled[i] = element;
    return filled;
}

bool __isBool<T>() { return T is bool; }
bool __isHalf<T>() { return T is half; }
bool __isFloat<T>() { return T is __BuiltinFloatingPointType; }
bool __isInt<T>() { return T is __BuiltinIntegerType; }
bool __isSignedInt<T>() { return __isInt<T>() & T is __BuiltinSignedArithmeticType; }
bool __isUnsignedInt<T>() { return __isInt<T>() & !__isSignedInt<T>(); }
bool __type_equals<T, U>() { return T is U; }
bool __type_equals<T, U>(T first, U second) { return T is U; }

// Only generic code names it, since a `DiffTensorView` takes no gradient but `AtomicAdd`.
typealias IDiffTensorWrapper = AtomicAdd;

// A gradient, for hand-written derivatives.
struct AtomicAdd<G : IFloat = float>
{
    TensorView<G> diff;
    T load_forward<T : IFloat, let N : int>(vector<uint, N> index) { return diff[index]; }
    void load_backward<T : IFloat, let N : int>(vector<uint, N> index, T value) { diff.InterlockedAdd(index, value); }
    void store_forward<T : IFloat, let N : int>(vector<uint, N> index, T value) { diff[index] = value; }
    T store_backward<T : IFloat, let N : int>(vector<uint, N> index) { return diff.InterlockedExchange(index, 0); }
    T loadOnce_forward<T : IFloat, let N : int>(vector<uint, N> index) { return diff[index]; }
    void loadOnce_backward<T : IFloat, let N : int>(vector<uint, N> index, T value) { diff[index] = value; }
    void storeOnce_forward<T : IFloat, let N : int>(vector<uint, N> index, T value) { diff[index] = value; }
    T storeOnce_backward<T : IFloat, let N : int>(vector<uint, N> index) { return diff[index]; }
}

struct DiffTensorView<T : IFloat = float, A = AtomicAdd> where A == AtomicAdd
{
    TensorView<T> primal;
    AtomicAdd<__Derivative<T>> diff;
}

// The derivatives of `load` and `store`, by the names that hand-written ones call them.
extension<T : IFloat> DiffTensorView<T>
{
    DifferentialPair<T> __load_forward<let N : int>(vector<uint, N> index) { return { primal[index], diff.load_forward<T, N>(index) }; }
    void __load_backward<let N : int>(vector<uint, N> index, T gradient) { diff.load_backward<T, N>(index, gradient); }
    void __store_forward<let N : int>(vector<uint, N> index, DifferentialPair<T> pair) { (primal[index] = pair.p, diff.store_forward<T, N>(index, pair.d)); }
    void __store_backward<let N : int>(vector<uint, N> index, inout DifferentialPair<T> pair) { pair.d = diff.store_backward<T, N>(index); }
}

struct TorchTensor<T>
{
    TensorView<T> view;
    TensorView<T> getView() { return view; }
    uint dims() { return view.dims(); }
    uint size(uint dimension) { return view.size(dimension); }
    uint stride(uint dimension) { return view.stride(dimension); }
    static This alloc(uint a) { return { __allocate<T>(a) }; }
    static This alloc(uint a, uint b) { return { __allocate<T>(a, b) }; }
    static This alloc(uint a, uint b, uint c) { return { __allocate<T>(a, b, c) }; }
    static This alloc(uint a, uint b, uint c, uint d) { return { __allocate<T>(a, b, c, d) }; }
    static This alloc(uint a, uint b, uint c, uint d, uint e) { return { __allocate<T>(a, b, c, d, e) }; }
    static This emptyLike<U>(TorchTensor<U> other) { return { __allocate_like<T>(other.view) }; }
    static This zerosLike<U>(TorchTensor<U> other) { return { __allocate_like<T>(other.view) }; }
    void fillValue(T value) { __dispatch_kernel(__fill<T>, uint3(256, 1, 1), uint3(256, 1, 1))(view, value); }
    void fillZero() { fillValue(T(0)); }
}

[CUDAKernel] void __fill<T>(TensorView<T> tensor, T value)
{
    let rank = tensor.dims() - (T is __BuiltinType ? 0 : 1);
    int64_t count = 1;
    for (uint axis = 0; axis < rank; axis++)
        count *= __op("tensor_size", tensor, axis);
    for (int64_t flat = 256 * cudaBlockIdx().x + cudaThreadIdx().x; flat < count; flat += 256 * 256)
    {
        int64_t rest = flat, offset = 0;
        for (int axis = rank - 1; axis >= 0; axis--)
        {
            offset += rest % __op("tensor_size", tensor, axis) * __op("tensor_stride", tensor, axis);
            rest /= __op("tensor_size", tensor, axis);
        }
        *(T*)((uint8_t*)tensor.data_ptr() + offset) = value;
    }
}

extension<T, let N : int> T[N]
{
    int getCount() { return N; }
}

extension<T, let N : int> vector<T, N>
{
    typealias Element = T;
    int getCount() { return N; }
}

extension<T, let R : int, let C : int> matrix<T, R, C>
{
    int getCount() { return R; }
}

extension<T : __BuiltinIntegerType> T
{
    static const T minValue = T(-1) < T(0) ? T(1) << (8 * sizeof(T) - 1) : T(0);
    static const T maxValue = ~minValue;
}

extension half
{
    static const half maxValue = 65504.0;
    static const half minValue = -maxValue;
}

extension float
{
    static const float maxValue = 0x1.fffffep127;
    static const float minValue = -maxValue;
}

extension BFloat16
{
    static const BFloat16 maxValue = 0x1.fep127;
    static const BFloat16 minValue = -maxValue;
}

extension FloatE4M3
{
    static const FloatE4M3 maxValue = 448.0;
    static const FloatE4M3 minValue = -maxValue;
}

extension FloatE5M2
{
    static const FloatE5M2 maxValue = 57344.0;
    static const FloatE5M2 minValue = -maxValue;
}

extension double
{
    static const double maxValue = 0x1.fffffffffffffp1023L;
    static const double minValue = -maxValue;
}

extension<T : __BuiltinFloatingPointType> T
{
    static T getPi() { return 3.14159265358979323846L; }
    float toFloat() { return this; }
}

extension<T : IFloat & __NumericType> T
{
    T scale<U : __BuiltinFloatingPointType>(U factor) { return this * T(factor); }
}

extension<T : __BuiltinIntegerType> T
{
    int toInt() { return this; }
    uint toUInt() { return this; }
    int64_t toInt64() { return this; }
    uint64_t toUInt64() { return this; }
    T shl(int count) { return this << count; }
    T shr(int count) { return this >> count; }
    T bitAnd(T other) { return this & other; }
    T bitOr(T other) { return this | other; }
    T bitXor(T other) { return this ^ other; }
    T bitNot() { return ~this; }
}

extension<T : IArithmetic> T where T : __NumericType
{
    T add(T other) { return this + other; }
    T sub(T other) { return this - other; }
    T mul(T other) { return this * other; }
    T div(T other) { return this / other; }
    T mod(T other) { return this % other; }
    T neg() { return -this; }
    bool equals(T other) { return all(this == other); }
    bool lessThan(T other) { return all(this < other); }
    bool lessThanOrEquals(T other) { return all(this <= other); }
}

// Whatever can be called conforms to these, whether or not it says so.
interface IFunc<R, each P> { R operator()(expand each P arguments); }
interface IMutatingFunc<R, each P> { [mutating] R operator()(expand each P arguments); }
interface IDifferentiableFunc<R, each P> { [Differentiable] R operator()(expand each P arguments); }
interface IDifferentiableMutatingFunc<R, each P> { [Differentiable] [mutating] R operator()(expand each P arguments); }

struct Conditional<T, let hasValue : bool>
{
    private T storage[hasValue];
    __init() {}
    __implicit_conversion [Differentiable] __init(T value) { set(value); }
    __implicit_conversion __init(Optional<T> value) { set(value.value); }
    [Differentiable] Optional<T> get() { if (hasValue) return storage[0]; return none; }
    [Differentiable] [mutating] void set(T value) { if (hasValue) storage[0] = value; }
}
