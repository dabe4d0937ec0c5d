typealias View = DiffTensorView<double>;
typealias Pair = DifferentialPair<double>;
#define CASE(name) [AutoPyBindCUDA] [CUDAKernel] [Differentiable] void name(View x, View y, View s)
// Six, but not known when compiling.
#define N int(x.size(0))
