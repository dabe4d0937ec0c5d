// Functions of scalars that the op table lacks. [__elementwise] maps one over vectors and matrices.

[__elementwise] T select<T>(bool condition, T ifTrue, T ifFalse) { return condition ? ifTrue : ifFalse; }
[__elementwise] bool and(bool a, bool b) { return a & b; }
[__elementwise] bool or(bool a, bool b) { return a | b; }
[__elementwise] bool not(bool a) { return !a; }
[__elementwise] int sign<T : __BuiltinArithmeticType>(T x) { return int(x > T(0)) - int(x < T(0)); }
[__elementwise] T mad<T : __BuiltinArithmeticType>(T x, T y, T z) { return x * y + z; }
[__elementwise] T min3<T : __BuiltinArithmeticType>(T x, T y, T z) { return min(x, min(y, z)); }
[__elementwise] T max3<T : __BuiltinArithmeticType>(T x, T y, T z) { return max(x, max(y, z)); }
[__elementwise] T median3<T : __BuiltinArithmeticType>(T x, T y, T z) { return max(min(x, y), min(max(x, y), z)); }
T min<T : IComparable & __StructType>(T x, T y) { return x < y ? x : y; }
T max<T : IComparable & __StructType>(T x, T y) { return x > y ? x : y; }

[__elementwise] bool isnan<T : __BuiltinFloatingPointType>(T x) { return x != x; }
// A FloatE4M3 has no infinity, so converting one gives its largest value.
[__elementwise] bool isinf<T : __BuiltinFloatingPointType>(T x) { return T is FloatE4M3 ? false : abs(x) == T(1.#INF); }
[__elementwise] bool isfinite<T : __BuiltinFloatingPointType>(T x) { return T is FloatE4M3 ? x == x : abs(x) < T(1.#INF); }
[__elementwise] T fabs<T : __BuiltinFloatingPointType>(T x) { return abs(x); }
[__elementwise] T fmin<T : __BuiltinFloatingPointType>(T x, T y) { return min(x, y); }
[__elementwise] T fmax<T : __BuiltinFloatingPointType>(T x, T y) { return max(x, y); }
[__elementwise] T fmin3<T : __BuiltinFloatingPointType>(T x, T y, T z) { return min3(x, y, z); }
[__elementwise] T fmax3<T : __BuiltinFloatingPointType>(T x, T y, T z) { return max3(x, y, z); }
[__elementwise] T fmedian3<T : __BuiltinFloatingPointType>(T x, T y, T z) { return median3(x, y, z); }
[__elementwise] T fdim<T : __BuiltinFloatingPointType>(T x, T y) { return max(x - y, T(0)); }
[__elementwise] T fmod<T : __BuiltinFloatingPointType>(T x, T y) { return x % y; }
[__elementwise] T divide<T : __BuiltinFloatingPointType>(T x, T y) { return x / y; }
[__elementwise] T frac<T : __BuiltinFloatingPointType>(T x) { return x - floor(x); }
[__elementwise] T fract<T : __BuiltinFloatingPointType>(T x) { return frac(x); }
[__elementwise] T rcp<T : __BuiltinFloatingPointType>(T x) { return T(1) / x; }
[__elementwise] T saturate<T : __BuiltinFloatingPointType>(T x) { return clamp(x, T(0), T(1)); }
[__elementwise] T step<T : __BuiltinFloatingPointType>(T edge, T x) { return x < edge ? T(0) : T(1); }
[__elementwise] T lerp<T : __BuiltinFloatingPointType>(T x, T y, T s) { return x + (y - x) * s; }
[__elementwise] T smoothstep<T : __BuiltinFloatingPointType>(T low, T high, T x) { return __hermite(saturate((x - low) / (high - low))); }
T __hermite<T : __BuiltinFloatingPointType>(T t) { return t * t * (T(3) - (t + t)); }
[__elementwise] T degrees<T : __BuiltinFloatingPointType>(T x) { return x * T(57.295779513082320877L); }
[__elementwise] T radians<T : __BuiltinFloatingPointType>(T x) { return x * T(0.017453292519943295769L); }
[__elementwise] T sinpi<T : __BuiltinFloatingPointType>(T x) { return sin(T.getPi() * x); }
[__elementwise] T cospi<T : __BuiltinFloatingPointType>(T x) { return cos(T.getPi() * x); }
[__elementwise] T tanpi<T : __BuiltinFloatingPointType>(T x) { return tan(T.getPi() * x); }
[__elementwise] T exp10<T : __BuiltinFloatingPointType>(T x) { return pow(T(10), x); }
[__elementwise] T powr<T : __BuiltinFloatingPointType>(T x, T y) { return pow(abs(x), y); }
[__elementwise] T ldexp<T : __BuiltinFloatingPointType>(T x, T exponent) { return x * exp2(exponent); }

void sincos<T : IFloat>(T x, out T sine, out T cosine) { (sine = sin(x), cosine = cos(x)); }
T modf<T : IFloat>(T x, out T whole) { return copysign(select(isinf(x), T(0), x - (whole = trunc(x))), x); }

[Differentiable] T frexp<T : __BuiltinFloatingPointType>(T x, out int exponent)
{
    exponent = 0;
    if (x == T(0) || !isfinite(x))
        return x;
    // As a double, scaled so that it is never subnormal.
    const int shift = abs(double(x)) < 0x1p-1000L ? 64 : 0;
    const double scaled = double(x) * (shift != 0 ? 0x1p64L : 1.0L);
    const int own = int(bit_cast<uint64_t>(no_diff scaled) >> 52 & 0x7ff) - 1022;
    exponent = own - shift;
    return T(scaled * exp2(double(-own / 2)) * exp2(double(own / 2 - own)));
}

[Differentiable] vector<T, N> frexp<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> x, out vector<int, N> exponent)
{
    $for (i in Range(N))
        x[i] = frexp(x[i], exponent[i]);
    return x;
}

[Differentiable] matrix<T, R, C> frexp<T : __BuiltinFloatingPointType, let R : int, let C : int>(matrix<T, R, C> x, out matrix<int, R, C> exponent)
{
    $for (row in Range(R))
        x[row] = frexp(x[row], exponent[row]);
    return x;
}

[__elementwise] T nextafter<T : __BuiltinFloatingPointType>(T x, T y)
{
    if (isnan(x) || isnan(y) || x == y)
        return isnan(x) ? x : y;
    let bits = __word(x);
    if (x == T(0))
        return copysign(reinterpret<T>(uint64_t(1)), y);
    return reinterpret<T>((x < y) == (x > T(0)) ? bits + 1 : bits - 1);
}

bool any<T : __NumericType>(T x) { return __fold("or", x != T(0)); }
bool all<T : __NumericType>(T x) { return __fold("and", x != T(0)); }

static const float INFINITY = 1.0f / 0.0f;
static const float NAN = asfloat(0x7fc00000);
