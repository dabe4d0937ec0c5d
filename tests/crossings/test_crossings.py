"""kbuild's features hold together, and under each of torch's ways to call an operator."""

import io
from pathlib import Path

import pytest
import torch
from torch.func import jvp, vmap
from torch.utils.checkpoint import checkpoint

SOURCE = Path(__file__).with_name("functions.slang").read_text()
DTYPES = {"element": torch.bfloat16, "row": torch.float32, "layer": torch.float16}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
ENTRY_POINTS = "\n".join(
    f'{name} = {{ dtypes = ["{str(dtype).removeprefix("torch.")}"], second-derivative = true }}'
    for name, dtype in DTYPES.items()
)


def curve(kind, gain, x):
    return torch.where(kind == 0, torch.sin(gain * x), gain * x * x)


def element(x, kind, gain, draw):
    return curve(kind, 1 if gain is None else gain, x) * (kind + 1) * draw


def row(x, kind, gain, draw):
    mean = curve(kind[..., None], 1 if gain is None else gain, x).mean(-1)
    return mean * x.gather(-1, kind[..., None])[..., 0] * draw


def layer(x, kind, weights, draw):
    if weights is not None:
        x = (weights[kind] @ x[..., None])[..., 0]
    return curve(kind[..., None], 0.5, x) * draw[..., None]


class Case:
    """One function's inputs, which are `x`, `kind` and an optional third, and its reference."""

    def __init__(self, target, name, has_third):
        self.operator = getattr(target.build(SOURCE, ENTRY_POINTS), name)
        self.reference, dtype = globals()[name], DTYPES[name]
        self.tolerance = TOLERANCES[dtype]
        torch.manual_seed(0)
        width, third = {"element": ((), ()), "row": ((40,), (40,)), "layer": ((8,), (2, 8, 8))}[name]
        x, kind = torch.randn(5, 7, *width).to(target.device, dtype), torch.randint(2, (5, 7)).to(target.device)
        third = (torch.randn(third) / 2).to(target.device, torch.float32 if name == "layer" else dtype)
        self.inputs = [x, kind, third if has_third else None]

    def assert_near(self, found, expected):
        for one, other in zip(found, expected, strict=True):
            assert (one.double() - other).norm() <= self.tolerance * other.norm()

    def compare(self, function, orders):
        """Its result, and that many orders of derivatives."""
        given, exact = leaves(self.inputs), leaves(doubled(self.inputs))
        result, draw = function(*given)
        assert draw.std() > 0
        self.assert_near(derivatives(result, given, orders), derivatives(self.reference(*exact, draw), exact, orders))


def is_float(value):
    return value is not None and value.is_floating_point()


def leaves(values):
    return [each.clone().requires_grad_() if is_float(each) else each for each in values]


def doubled(values):
    return [each.double() if is_float(each) else each for each in values]


def derivatives(result, inputs, orders):
    found, last = [result], [result]
    for order in range(1, orders + 1):
        loss = sum(each.float().square().sum() for each in last) / 16
        last = torch.autograd.grad(loss, list(filter(is_float, inputs)), create_graph=order < orders)
        found += last
    return found


FORMS = pytest.mark.parametrize(("name", "has_third"), [(name, third) for name in DTYPES for third in (True, False)])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def hardware(request):
    return request.getfixturevalue(request.param)


def for_each_row(operator):
    return lambda x, kind, third: tuple(map(torch.stack, operator.foreach(list(x), list(kind), third)))


def vmapped(operator):
    return vmap(operator, in_dims=(0, 0, None), randomness="different")


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(lambda *inputs: function(*inputs), fullgraph=True, **options)


@FORMS
def test_two_orders_of_derivatives(target, name, has_third):
    case = Case(target, name, has_third)
    case.compare(case.operator, orders=2)
    case.compare(for_each_row(case.operator), orders=2)


@FORMS
def test_transforms(hardware, name, has_third):
    case = Case(hardware, name, has_third)
    case.compare(vmapped(case.operator), orders=2)
    case.compare(vmapped(for_each_row(case.operator)), orders=2)
    case.compare(lambda *inputs: checkpoint(case.operator, *inputs, use_reentrant=False), orders=2)
    x, *rest = case.inputs
    tangent = torch.randn_like(x)
    *found, draw = jvp(lambda x: case.operator(x, *rest), (x,), (tangent,), has_aux=True)
    case.assert_near(found, jvp(lambda x: case.reference(x, *doubled(rest), draw), (x.double(),), (tangent.double(),)))


@FORMS
def test_torch_compile(hardware, name, has_third):
    case = Case(hardware, name, has_third)
    wrap = vmapped if has_third else for_each_row
    case.compare(compiled(wrap(case.operator), backend="aot_eager"), orders=1)


@FORMS
def test_export(hardware, name, has_third):
    case = Case(hardware, name, has_third)

    class Model(torch.nn.Module):
        def forward(self, x, kind, third):
            return case.operator(x, kind, third)

    rows, saved = {0: torch.export.Dim("rows")}, io.BytesIO()
    torch.export.save(torch.export.export(Model(), tuple(case.inputs), dynamic_shapes=(rows, rows, None)), saved)
    model = torch.export.load(io.BytesIO(saved.getvalue())).module()
    case.inputs[:2] = (each[:3] for each in case.inputs[:2])
    case.compare(model, orders=2)
    assert not model(*case.inputs)[1].equal(model(*case.inputs)[1])


@FORMS
def test_deterministic_mode(hardware, name, has_third):
    case = Case(hardware, name, has_third)
    torch.use_deterministic_algorithms(True)
    try:
        case.compare(case.operator, orders=2)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("subscript", [-1, 2**32])
def test_a_subscript_out_of_range(cpu, name, subscript):
    case = Case(cpu, name, has_third=True)
    case.inputs[1][2, 3] = subscript
    for function in (case.operator, for_each_row(case.operator), vmapped(case.operator)):
        with pytest.raises(IndexError, match=rf"kernels.slang:\d+:\d+: index {subscript} is out of bounds"):
            function(*case.inputs)


@pytest.mark.cuda
@FORMS
def test_a_cuda_graph_draws_afresh(cuda, name, has_third):
    case = Case(cuda, name, has_third)
    graph, given, exact = torch.cuda.CUDAGraph(), leaves(case.inputs), leaves(doubled(case.inputs))

    def step():
        result, draw = (for_each_row(case.operator) if has_third else case.operator)(*given)
        return [each.detach() for each in derivatives(result, given, orders=2)], draw

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        found, draw = step()
    earlier = torch.zeros_like(draw)
    for _ in range(2):
        graph.replay()
        assert not draw.equal(earlier)
        case.assert_near(found, derivatives(case.reference(*exact, draw), exact, orders=2))
        earlier = draw.clone()
