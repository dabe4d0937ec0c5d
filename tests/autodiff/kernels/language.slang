#include "case.slang"

CASE(mixed_built_ins)
{
    double a = x[0], b = x[1], c = x[2];
    y[0] = log2(b) + exp2(a) + log10(b) + atan2(a, c) + acos(a);
    y[1] = clamp(c, a, b) + lerp(c, b, a) + pow(c, 2.0) + pow(b, a) + rsqrt(b);
    y[2] = length(cross(double3(a, b, c), double3(c, a, 1)));
    y[3] = determinant(double2x2(a, b, c, a));
}

struct Ray : IDifferentiable
{
    double2 origin;
    double speed;
    int bounces;

    [Differentiable] __init(double2 from, double scale) { origin = from * scale; speed = scale * scale; bounces = 2; }
    [Differentiable] double reach() { return dot(origin, origin) * speed * bounces; }
    [Differentiable] [mutating] void advance(double time) { origin += speed * time; speed *= origin.x; bounces++; }
    [Differentiable] static Ray mirror(Ray ray) { return Ray(ray.origin.yx, ray.speed); }
    property double half_speed
    {
        [Differentiable] get { return speed / 2; }
        [Differentiable] set { speed = newValue * 2; }
    }
    __subscript(int axis) -> double { [Differentiable] get { return origin[axis] * speed; } }
}

[Differentiable] Ray operator+(Ray a, Ray b) { return Ray(a.origin + b.origin, a.speed * b.speed); }

CASE(members)
{
    var ray = Ray(double2(x[0], x[1]), x[3]);
    y[0] = ray.reach();
    ray.advance(x[2]);
    ray.half_speed *= x[4];
    y[1] = ray.reach() + ray.half_speed;
    y[2] = (Ray.mirror(ray) + ray)[N - 5];
}

struct Nested : IDifferentiable { Ray rays[2]; double2x2 turn; }
[Differentiable] [PreferRecompute] double trace(inout Nested nested, int which, out Ray last)
{
    nested.rays[which].origin = mul(nested.turn, nested.rays[1 - which].origin);
    last = nested.rays[which];
    return last.reach();
}

CASE(nested_structs)
{
    Nested nested = { { Ray(double2(x[0], x[1]), x[3]), Ray(x[5], x[4]) }, double2x2(x[2], 1, x[0], x[5]) };
    Ray last;
    y[0] = trace(nested, N % 2, last);
    y[1] = trace(nested, 1, last) + last.origin.y;
    y[2] = nested.rays[0].origin.x;
}

struct Slope : IDifferentiable { typealias Differential = Slope; double rise; double2 side; }
struct Point : IDifferentiable
{
    typealias Differential = Slope;
    int label;
    double2 side;
    [DerivativeMember(Slope.rise)] double height;
}
[ForwardDerivative(heightForward)] [BackwardDerivative(heightBackward)]
double height(Point p) { return p.height * p.side.y * p.label; }
Pair heightForward(DifferentialPair<Point> p)
{
    return diffPair(height(p.p), (p.d.rise * p.p.side.y + p.p.height * p.d.side.y) * p.p.label);
}
void heightBackward(inout DifferentialPair<Point> p, double d)
{
    Slope slope = { d * p.p.side.y * p.p.label, double2(0, d * p.p.height * p.p.label) };
    p = diffPair(p.p, slope);
}

CASE(written_differential)
{
    Point p = { 3, double2(x[0], x[1]), x[2] };
    y[0] = sin(height(p)) * p.side.x;
}

[BackwardDerivative(reachBackward)] double reach(Ray ray) { return 2 * ray.reach(); }
void reachBackward(inout DifferentialPair<Ray> ray, double d)
{
    bwd_diff(Ray.reach)(ray, d);
    Ray.Differential twice = Ray.dadd(Ray.dadd(Ray.dzero(), ray.d), Ray.dmul(1.0, ray.d));
    ray = diffPair(ray.p, twice);
}

CASE(synthesised_differential) { y[0] = reach(Ray(double2(x[0], x[1]), x[2])); }

interface IActivation { [Differentiable] double apply(double v); }
struct Leaky : IActivation { no_diff double slope; [Differentiable] double apply(double v) { return v > 0 ? v : slope * v; } }
struct Smooth : IActivation { [Differentiable] double apply(double v) { return log(1 + exp(v)); } }
[Differentiable] double twice<A : IActivation>(A activation, double v) { return activation.apply(activation.apply(v)); }
[Differentiable] double once(IActivation activation, double v) { return activation.apply(v); }
[Differentiable] T cube<T : __BuiltinFloatingPointType>(T v) { return v * v * v; }
[Differentiable] T either<T : IDifferentiable>(bool first, T a, T b) { return first ? a : b; }
[Differentiable] double total<let Count : int>(vector<double, Count> v)
{
    double sum = 0;
    for (int i = 0; i < Count; i++) sum += v[i] * v[(i + 1) % Count];
    return sum;
}

CASE(generics_and_interfaces)
{
    Leaky leaky = { 0.25 };
    Smooth smooth;
    y[0] = twice(leaky, x[2]) + twice(smooth, x[0]) * once(smooth, x[1]);
    y[1] = cube(x[3]) + total(double3(x[0], x[1], x[2]));
    y[2] = either(N == 6, Ray(x[4], x[5]), Ray(x[0], x[1])).reach();
}

[Differentiable] [PreferRecompute] void rotate(inout double a, inout double b, double angle, out double product, inout int calls)
{
    double old = a;
    a = a * cos(angle) - b * sin(angle);
    b = old * sin(angle) + b * cos(angle);
    product = a * b * ++calls;
}

CASE(inout_and_out)
{
    double3 v = double3(x[0], x[1], x[2]);
    int calls = 0;
    rotate(v.z, v.x, v.z, v.y, calls);
    rotate(v[N % 3], v.y, x[3], y[3], calls);
    y[0] = v.x; y[1] = v.y; y[2] = v.z * calls;
}

[Differentiable] [PreferRecompute] void smear(inout double values[100], int stride)
{
    for (int i = stride; i < 100; i++) values[i] = sin(values[i] + 0.5 * values[i - stride]);
}

CASE(large_array)
{
    double values[100];
    for (int i = 0; i < 100; i++) values[i] = x[i % N] * (0.5 + 0.01 * i);
    double before[100] = values;
    smear(values, N);
    values[N] *= values[99];
    y[0] = values[N] * before[N + 90];
    y[1] = values[98];
}

CASE(run_time_indices)
{
    double bins[3] = { 1, 1, 1 };
    double3x3 m = double3x3(0);
    for (int i = 0; i < N; i++)
    {
        bins[(i * i) % 3] *= x[i];
        m[i % 3][i / 2] += bins[i % 3];
    }
    y[0] = bins[0]; y[1] = bins[1]; y[2] = mul(m, m)[N % 3].y; y[3] = dot(m[2], m[1]);
}

[Differentiable] Tuple<double, double2> split(double a, double b) { return makeTuple(a * b, double2(b, a / b)); }

CASE(tuples_and_casts)
{
    let parts = split(x[0], x[1]);
    y[0] = parts._0 * parts._1.y + int(x[1] * 3);
    y[1] = x[0] > 0 && x[2] * x[3] < 0 ? x[4] * x[5] : x[1];
}

[Differentiable] [PreferRecompute] Optional<double> root(Optional<double> a)
{
    if (a.hasValue && a.value > 0) return sqrt(a.value);
    return none;
}
CASE(optionals) { if (let r = root(root(x[1]))) y[0] = r; }

[Differentiable] [PreferCheckpoint] double kept(double a) { return exp(sin(a)); }
[Differentiable] [PreferRecompute] double recomputed(double a) { return kept(a) * kept(a * a); }
CASE(preferences) { y[0] = recomputed(recomputed(x[3]) * 0.3); }

// Unused values are NaN, and have infinite partials.
[Differentiable] [PreferRecompute] double risky(double a) { return sqrt(a) * log(a); }
CASE(unused_nans)
{
    double direct = sqrt(x[2]), called = risky(x[4]), roots[6];
    for (int i = 0; i < N; i++) roots[i] = sqrt(x[i]);
    y[0] = x[2] > 0 ? direct : x[0];
    if (x[4] > 0) y[1] = called;
    y[2] = roots[N - 1];
}

static double gain = 3;
[Differentiable] double amplified(double a) { return gain * a * a; }
CASE(static_that_is_only_read) { y[0] = amplified(x[0]); }

// Hand-written derivatives.

struct Beam : IDifferentiable { double2 origin; no_diff int id; }
[Differentiable] double spread(Beam b, out double extra) { extra = b.origin.x * b.id; return dot(b.origin, b.origin); }
[BackwardDerivative(wrappedBackward)] [ForwardDerivative(wrappedForward)]
double wrapped(double2 p) { double e; return spread({ p, 3 }, e) + e; }
void wrappedBackward(inout DifferentialPair<double2> p, double d)
{
    Beam b = { p.p, 3 };
    var pair = diffPair(b);
    bwd_diff(spread)(pair, d, d);
    p = diffPair(p.p, pair.d.origin);
}
Pair wrappedForward(DifferentialPair<double2> p) { return diffPair(wrapped(p.p), 2 * dot(p.p, p.d) + 3 * p.d.x); }

CASE(both_written)
{
    double w = wrapped(double2(x[0], x[1]));
    y[0] = w;
    y[1] = w * x[1];
}

double squared(double a) { return a * a; }
[ForwardDerivativeOf(squared)] Pair squaredForward(Pair a) { return diffPair(a.p * a.p, 2 * a.p * a.d); }
void stretch(inout double2 v, double by, out double sum) { v *= by; sum = v.x + v.y; }
[BackwardDerivativeOf(stretch)] void stretchBackward(inout DifferentialPair<double2> v, inout Pair by, double sum)
{
    by = diffPair(by.p, dot(v.d + sum, v.p));
    v = diffPair(v.p, (v.d + sum) * by.p);
}

CASE(one_written_and_one_transposed)
{
    double2 v = double2(x[0], squared(x[1]));
    stretch(v, x[2], y[0]);
    y[1] = v.x * v.y;
}

[Differentiable] [BackwardDerivative(waveBackward)] double wave(double a) { return sin(a) * a; }
void waveBackward(inout Pair a, double d) { a = diffPair(a.p, d * fwd_diff(wave)(diffPair(a.p, 1.0)).d); }
CASE(backward_written_with_forward) { y[0] = wave(wave(x[1])); }

[PrimalSubstitute(plainProduct)] double fastProduct(double a, double b) { return a * b; }
[Differentiable] double plainProduct(double a, double b) { return b * a; }
double fastCube(double a) { return a * a * a; }
[PrimalSubstituteOf(fastCube)] [Differentiable] double plainCube(double a) { return fastProduct(a, a) * a; }
[PrimalSubstitute(fastCube)] double fasterCube(double a) { return a * a * a; }
CASE(substitutes) { y[0] = fastProduct(x[0], fastCube(x[1])); y[1] = fasterCube(x[2]); }

struct Table
{
    View values;
    [BackwardDerivative(readBackward)] [ForwardDerivative(readForward)] double read(int i) { return 2 * values[i]; }
    void readBackward(int i, double d) { values.diff.diff.InterlockedAdd(i, 2 * d); }
    Pair readForward(int i) { return diffPair(read(i), 2.0L * values.diff.diff[i]); }
}

CASE(written_for_a_method)
{
    Table table = { x };
    for (int i = 0; i < 4; i++) y[i] = table.read(i) * table.read(N - 1);
}

// Second derivatives, by way of first ones in a differentiable kernel.

[Differentiable] double energy(double2 v, int n)
{
    double sum = pow(v.y, v.x - 0.6L), terms[2] = { v.x, v.y };
    for (int i = 0; i < n; i++)
    {
        terms[i % 2] = sin(terms[0] * terms[1]) + sum;
        if (i == 4) break;
        sum = sum * 0.5 + terms[i % 2] * v.x;
    }
    return sum;
}

CASE(of_a_forward_derivative) { y[0] = fwd_diff(energy)(diffPair(double2(x[0], x[1]), double2(x[2], x[3])), N).d; }

CASE(of_a_backward_derivative)
{
    var v = diffPair(double2(x[0], x[1]));
    bwd_diff(energy)(v, N, x[2]);
    y[0] = v.d.x; y[1] = v.d.y * v.p.x;
}

// What follows differs from finite differences on purpose.

double plain(double a) { return a * a; }
void bump(inout double a) { a *= 3; }
[TreatAsDifferentiable] double treated(double a) { return a * a; }
[Differentiable] double mixed(double a, no_diff double b, no_diff out double c) { c = a * b; return a * b; }
[Differentiable] no_diff double silent(double a) { return a * a; }
double declared(no_diff double a) { return a * a; }
struct Weighted : IDifferentiable
{
    double value;
    no_diff double weight;
    [Differentiable] [NoDiffThis] double scale(double by) { return value * by; }
}

CASE(no_diff_expressions)
{
    double a = x[0], b = x[1];
    no_diff double c = x[2];
    y[0] = a * no_diff plain(a) + b * detach(b);
    y[1] = a * c + b * no_diff (x[3] * x[4]);
    y[2] = a * treated(b) + b * declared(a);
    no_diff bump(b);
    y[3] = a * b;
}

CASE(no_diff_declarations)
{
    double c;
    y[0] = mixed(x[0], x[1], c) + c * x[2];
    y[1] = silent(x[0]) * x[1];
    Weighted w = { x[3], x[4] };
    y[2] = w.value * w.weight;
    y[3] = w.scale(x[5]) + x.primal[0];
}

[Differentiable] [ForwardDerivative(roundedForward)] double rounded(double a) { return round(a); }
Pair roundedForward(Pair a) { return diffPair(round(a.p), a.d); }
CASE(straight_through) { y[0] = rounded(x[1]) * x[0]; }

struct Gauge
{
    int turns;
    double read(double angle) { return detach(angle) * detach(angle) * turns; }
}

extension Gauge
{
    [ForwardDerivativeOf(read)] Pair read_forward(Pair angle) { return diffPair(read(angle.p), 2 * angle.p * turns * angle.d); }
}

extension<T : __BuiltinFloatingPointType, A : IDiffTensorWrapper> DiffTensorView<T, A>
{
    [Differentiable] vector<T, 2> loadTwo(uint first) { return { this.load(first), this.load(first + 1) }; }
}

CASE(extensions_that_give_derivatives)
{
    Gauge gauge = { 3 };
    y[0] = gauge.read(x[0]);
    y[1] = length(x.loadTwo(2));
}

[Differentiable] void both(inout double a, inout double b) { a = a * a; b = b * 3 + a; }
CASE(one_variable_as_two_arguments)
{
    double a = x[0], v[3] = { x[1], x[2], x[3] };
    both(a, a);
    both(v[N - 6], v[0]);
    both(v[1], v[N - 4]);
    y[0] = a; y[1] = v[0]; y[2] = v[1]; y[3] = v[2];
}

[ForwardDerivative(tripled_forward)] [BackwardDerivative(tripled_backward)]
void tripled(View x, View y) { y[0] = 3 * x[1]; }
void tripled_forward(View x, View y) { let v = x.__load_forward(1); y.__store_forward(0, diffPair(3 * v.p, 3 * v.d)); }
void tripled_backward(View x, View y) { Pair v; y.__store_backward(0, v); x.__load_backward(1, 3 * v.d); }

CASE(derivatives_of_load_and_store_by_name) { tripled(x, y); }
