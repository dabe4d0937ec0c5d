// Vectors and matrices. `m[i]` is a row.

T dot<T : __BuiltinArithmeticType, let N : int>(vector<T, N> x, vector<T, N> y) { return __fold("add", x * y); }
T length<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> x) { return N == 1 ? abs(x[0]) : sqrt(dot(x, x)); }
T distance<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> x, vector<T, N> y) { return length(x - y); }
T normalize<T : __BuiltinFloatingPointType>(T x) { return x / __nonzero(abs(x)); }
vector<T, N> normalize<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> x) { return x / __nonzero(length(x)); }
T __nonzero<T : __BuiltinFloatingPointType>(T x) { return x == T(0) ? T(1) : x; }
vector<T, 3> cross<T : __BuiltinArithmeticType>(vector<T, 3> x, vector<T, 3> y) { return x.yzx * y.zxy - x.zxy * y.yzx; }
vector<T, 4> dst<T : __BuiltinFloatingPointType>(vector<T, 4> x, vector<T, 4> y) { return { T(1), x.y * y.y, x.z, y.w }; }
float4 lit(float nl, float nh, float m) { return { 1.0, max(nl, 0.0), nl < 0 || nh < 0 ? 0.0 : pow(nh, m), 1.0 }; }
vector<T, N> reflect<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> i, vector<T, N> n) { return i - T(2) * dot(n, i) * n; }
vector<T, N> faceforward<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> n, vector<T, N> i, vector<T, N> ng) { return dot(ng, i) < T(0) ? n : -n; }

[Differentiable] vector<T, N> refract<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> i, vector<T, N> n, T eta)
{
    let cosine = dot(n, i);
    let k = T(1) - eta * eta * (T(1) - cosine * cosine);
    return k < T(0) ? vector<T, N>(T(0)) : eta * i - (eta * cosine + sqrt(k)) * n;
}

T mul<T : __BuiltinArithmeticType>(T x, T y) { return x * y; }
T mul<T : __BuiltinArithmeticType, let N : int>(vector<T, N> x, vector<T, N> y) { return dot(x, y); }
vector<T, N> mul<T : __BuiltinArithmeticType, let N : int>(vector<T, N> x, T y) { return x * y; }
vector<T, N> mul<T : __BuiltinArithmeticType, let N : int>(T x, vector<T, N> y) { return x * y; }
matrix<T, R, C> mul<T : __BuiltinArithmeticType, let R : int, let C : int>(matrix<T, R, C> x, T y) { return x * y; }
matrix<T, R, C> mul<T : __BuiltinArithmeticType, let R : int, let C : int>(T x, matrix<T, R, C> y) { return x * y; }

[Differentiable] vector<T, R> mul<T : __BuiltinArithmeticType, let R : int, let C : int>(const matrix<T, R, C> m, const vector<T, C> v)
{
    vector<T, R> product;
    $for (row in Range(R))
        product[row] = dot(m[row], v);
    return product;
}

[Differentiable] vector<T, C> mul<T : __BuiltinArithmeticType, let R : int, let C : int>(const vector<T, R> v, const matrix<T, R, C> m)
{
    var product = v[0] * m[0];
    $for (row in Range(1, R))
        product += v[row] * m[row];
    return product;
}

[Differentiable] matrix<T, R, C> mul<T : __BuiltinArithmeticType, let R : int, let N : int, let C : int>(const matrix<T, R, N> x, const matrix<T, N, C> y)
{
    matrix<T, R, C> product;
    $for (row in Range(R))
        product[row] = mul(x[row], y);
    return product;
}

[Differentiable] matrix<T, C, R> transpose<T : __BuiltinType, let R : int, let C : int>(const matrix<T, R, C> m)
{
    matrix<T, C, R> transposed;
    $for (row in Range(R))
        $for (column in Range(C))
            transposed[column][row] = m[row][column];
    return transposed;
}

T determinant<T : __BuiltinArithmeticType>(matrix<T, 1, 1> m) { return m[0][0]; }
T determinant<T : __BuiltinArithmeticType>(matrix<T, 2, 2> m) { return m[0][0] * m[1][1] - m[0][1] * m[1][0]; }
T determinant<T : __BuiltinArithmeticType>(matrix<T, 3, 3> m) { return dot(m[0], cross(m[1], m[2])); }

[Differentiable] T determinant<T : __BuiltinArithmeticType>(const matrix<T, 4, 4> m)
{
    let s = cross(m[0].xyz, m[1].xyz), t = cross(m[2].xyz, m[3].xyz);
    let u = m[0].xyz * m[1].w - m[1].xyz * m[0].w, v = m[2].xyz * m[3].w - m[3].xyz * m[2].w;
    return dot(s, v) + dot(t, u);
}
