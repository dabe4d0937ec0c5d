typealias Weights = DiffTensorView<half>;

/// A network with three hidden layers. The build defines its widths.
[Differentiable] CoopVec<half, OUT> network(
    CoopVec<half, IN> x, uniform Weights w0, uniform Weights w1, uniform Weights w2, uniform Weights w3)
{
    var h = max(coopVecMatMul<half, WIDTH>(x, w0), 0.0h);
    h = max(coopVecMatMul<half, WIDTH>(h, w1), 0.0h);
    h = max(coopVecMatMul<half, WIDTH>(h, w2), 0.0h);
    return coopVecMatMul<half, OUT>(h, w3);
}
