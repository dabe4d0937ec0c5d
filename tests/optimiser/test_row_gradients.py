"""An operator's backward pass over rows, whose adds are moved and merged, agrees with the derivative as it was made."""

import random

import pytest
import torch
from optimiser.test_cuda_rows import compare, variants
from optimiser.test_random_kernels import batches

BATCH = 4
BLOCK = 32
_PARAMETERS = "DiffTensorView x, {uniform}DiffTensorView weight, {label}, DiffTensorView y"


class _Writer:
    """Writes a plain function for one row, or a kernel with a block for each."""

    def __init__(self, seed):
        self.random, self.name, self.is_kernel = random.Random(seed), f"f{seed}", seed % BATCH == 0
        self.row = "row, " * self.is_kernel
        self.values = ["0.5"]

    def one_of(self, *choices):
        return self.random.choice(choices)

    def term(self):
        own, value = f"x[{self.row}j]", self.one_of(*self.values)
        return self.one_of(
            *(f"{own} * {value}", f"{own} * weight[j]", f"sin({own} - {value})", f"{own} * {own}"),
            *(f"({own} > 0 ? {own} : weight[j] * {value})", f"(j == label ? {own} : {value})"),
            f"x[{self.row}n - 1 - j] * weight[j]",
        )

    def loop(self, body):
        start, step = ("cudaThreadIdx().x", "j += cudaBlockDim().x") if self.is_kernel else ("0", "j++")
        stop = self.one_of("n", "n", "n", "n", "n", "n - 2")
        guard = self.one_of("", "", "", "", f"if (x[{self.row}j] > -1) ", "if (j % 3 != 1) ")
        return f"for (uint j = {start}; j < {stop}; {step}) {guard}{body}"

    def statement(self, name):
        kind = self.one_of("sum", "sum", "sum", "extreme", "element", "branch", "mode", "choice")
        if kind == "element":
            return f"float {name} = x[{self.row}{self.one_of('label', 'label', '1')}];"
        if kind == "choice" and not self.is_kernel:
            term = self.one_of("x[j]", self.term())
            step = self.one_of(f"if ({term} > {name}) {name} = {term};", f"{name} = x[j] < {name} ? {name} : {term};")
            return f"float {name} = {self.one_of('-9', 'x[0]', '3 * weight[1]')}; {self.loop(step)}"
        if kind == "extreme":
            loop = self.loop(f"{name} = max({name}, x[{self.row}j]);")
            return f"float {name} = -9; {loop}" + f" {name} = BlockMax({name});" * self.is_kernel
        other = f"if (n > 30) {name} = max({name}, x[{self.row}j]); else " * (kind == "mode")
        loop = self.loop(f"{{ {other}{name} += {self.term()}; }}")
        guard = "if (label % 2 == 0) " * (kind == "branch")
        total = f"BlockSum({name})" if self.is_kernel else name
        return f"float {name} = 0; {guard}{loop} {name} = {total} / n;"

    def source(self):
        lines = [self.one_of("", "", "if (label == 3) return;")]
        for number in range(self.one_of(1, 2, 2, 3)):
            lines.append(self.statement(f"v{number}"))
            self.values.append(f"v{number}")
        lines.append(self.loop(f"y[{self.row}j] = {self.term()} + {' * '.join(self.values)};"))
        if self.is_kernel:
            head = f"[CUDAKernel] void {self.name}({_PARAMETERS.format(uniform='', label='TensorView<int> labels')})"
            lines.insert(0, "uint row = cudaBlockIdx().x, n = x.size(1), label = labels[row];")
        else:
            head = f"void {self.name}({_PARAMETERS.format(uniform='uniform ', label='int label')})"
            lines.insert(0, "uint n = x.size(0);")
        return "\n".join([f"[Differentiable] {head} {{", *lines, "}\n"])

    def entry_point(self):
        launch = f', grid = "x.shape[0]", block = {BLOCK}' * self.is_kernel
        return f'{self.name} = {{ outputs = {{ y = "x.shape" }}{launch} }}\n'


def output_and_gradients(function, x, weight, labels, seed, device):
    leaves = [each.detach().to(device).requires_grad_() for each in (x, weight)]
    y = function(*leaves, labels.to(device))
    found = torch.autograd.grad(y, leaves, seed.to(device), materialize_grads=True)
    return [each.cpu() for each in (y, *found)]


@pytest.mark.parametrize("batch", batches(usual=1))
def test_random_functions_of_rows(batch, target, cpu):
    writers = [_Writer(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    sources = {each.name: each.source() for each in writers}
    project = "".join(sources.values()), "".join(each.entry_point() for each in writers)
    fast, plain = target.build(*project), cpu.build(*project, optimise=False)
    for name, source in sources.items():
        for rows, width in [(9, 5), (40, 24), (7, 61), (5, 520), (2, 9000)]:
            torch.manual_seed(width)
            labels = torch.randint(5, (rows,), dtype=torch.int32)
            given = torch.randn(rows, width), torch.randn(width), labels, torch.randn(rows, width)
            with target.watching(seed=width):
                found = output_and_gradients(getattr(fast, name), *given, target.device)
            expected = output_and_gradients(getattr(plain, name), *given, "cpu")
            for one, other in zip(found, expected, strict=True):
                assert torch.allclose(one, other, 1e-3, 1e-4 * other.abs().max().item()), f"{width=}\n{source}"


# Each iteration's code, its output from the states around it, and whether the output then holds every state.
RECURRENCES = {
    "stored_after": ("h = sin(h) + x[j]; y[j] = h;", lambda before, after: after, True),
    "stored_before": ("y[j] = h; h = sin(h) + x[j];", lambda before, after: before, True),
    "scaled": ("h = sin(h) + x[j]; y[j] = 2 * h;", lambda before, after: 2 * after, False),
    "overwritten": ("h = sin(h) + x[j]; y[j] = h; y[j] = 3 * h;", lambda before, after: 3 * after, False),
}


@pytest.fixture(scope="module")
def recurrences(gpu):
    head = "[Differentiable] void {}(DiffTensorView x, DiffTensorView y)"
    source = "".join(
        f"{head.format(name)} {{ float h = 0.5; for (uint j = 0; j < x.size(0); j++) {{ {body} }} }}\n"
        for name, (body, _, _) in RECURRENCES.items()
    )
    return gpu.build(source, "".join(f'{name} = {{ outputs = {{ y = "x.shape" }} }}\n' for name in RECURRENCES))


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_loop_with_state_reverses_from_its_output_or_in_stretches(name, recurrences, gpu):
    _, output_of, holds_states = RECURRENCES[name]
    for length in (1, 2, 63, 64, 65, 128, 129, 1024, 1220):
        x, seed = torch.randn(2, 3, length, generator=torch.Generator().manual_seed(length))
        exact, states = x.double().requires_grad_(), [torch.full((3,), 0.5)]
        for column in exact.unbind(1):
            states.append(states[-1].sin() + column)
        all_states = torch.stack(states, 1)
        (expected,) = torch.autograd.grad(output_of(all_states[:, :-1], all_states[:, 1:]), exact, seed.double())
        leaf = x.to(gpu.device).requires_grad_()
        y = getattr(recurrences, name)(leaf)
        assert any(each.data_ptr() == y.data_ptr() for each in y.grad_fn.saved_tensors) == holds_states
        (found,) = torch.autograd.grad(y, leaf, seed.to(gpu.device))
        torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-3, atol=1e-3)


EXTREMES = """
[Differentiable] float spread(DiffTensorView x, float floor)
{
    float top = floor, bottom = 1e30;
    for (uint j = 0; j < x.size(0); j++) { top = max(top, x[j]); bottom = min(abs(x[j]), bottom); }
    return top * top - 3 * bottom;
}
[Differentiable] void masked_softmax(DiffTensorView x, TensorView<bool> mask, float heat, DiffTensorView y)
{
    float top = -1e30, sum = 0;
    for (int j = 0; j < x.size(0); j++) if (mask[j]) top = max(top, x[j] / heat);
    for (int j = 0; j < x.size(0); j++) if (mask[j]) sum += exp(x[j] / heat - top);
    for (int j = 0; j < x.size(0); j++) y[j] = mask[j] ? exp(x[j] / heat - top) / sum : 0.0;
}
[Differentiable] float first_peak(DiffTensorView x, float floor)
{
    float top = floor;
    for (int j = 1; j < x.size(0); j++)
        if (x[j] > top) top = x[j];
    return top * top;
}
[Differentiable] float norm(DiffTensorView x, int label, uniform int order)
{
    if (label < 0) return 0;
    float total = 0;
    for (uint j = 0; j < x.size(0); j++)
        if (order == 0) total = max(total, abs(x[j]));
        else total += order == 1 ? abs(x[j]) : x[j] * x[j];
    return total;
}"""


@pytest.fixture(scope="module")
def extremes(gpu):
    entry_points = 'spread = { second-derivative = true }\nmasked_softmax = { outputs = { y = "x.shape" } }'
    return gpu.build(EXTREMES, f"{entry_points}\nnorm = {{}}\nfirst_peak = {{}}")


@pytest.mark.parametrize("width", [3, 40, 301])
def test_a_running_extreme_shares_its_gradient_among_ties_in_every_mode(width, extremes, gpu):
    def reference(x, floor):
        return torch.cat([x, floor[:, None]], 1).amax(1) ** 2 - 3 * x.abs().amin(1)

    def derivatives(function, device):
        x, floor = (each.detach().to(device).requires_grad_() for each in given)
        firsts = torch.autograd.grad(function(x, floor).sum(), (x, floor), create_graph=True)
        seconds = torch.autograd.grad((firsts[0] * x.detach()).sum(), (x, floor))
        _, tangent = torch.func.jvp(function, (x.detach(), floor.detach()), (x.detach(), floor.detach() + 1))
        return [each.detach().cpu() for each in (*firsts, *seconds, tangent)]

    torch.manual_seed(width)
    given = torch.randint(1, 5, (20, width)).float(), torch.randint(3, 6, (20,)).float()
    torch.testing.assert_close(derivatives(extremes.spread, gpu.device), derivatives(reference, "cpu"))


@pytest.mark.parametrize("width", [40, 301])
def test_a_softmax_with_a_mask_and_no_detach_gets_teams_both_ways(width, extremes, gpu):
    def reference(x, mask, heat):
        return (x / heat[:, None]).masked_fill(~mask, -torch.inf).softmax(1)

    torch.manual_seed(width)
    given = [torch.randn(9, width), torch.rand(9, width) < 0.7, 0.5 + torch.rand(9)]
    with gpu.watching(seed=width) as ran:
        compare(extremes.masked_softmax, reference, given, gpu.device)
    assert ran is None or variants(ran) == {"kept_ragged" if width % 4 else "kept"}


@pytest.mark.parametrize("order", range(3))
def test_a_mode_inside_a_loop_under_a_branch_gets_teams_both_ways(order, extremes, gpu):
    def reference(x, label):
        return [x.abs().amax(1), x.abs().sum(1), x.square().sum(1)][order] * (label >= 0)

    torch.manual_seed(order)
    given = [torch.randint(-3, 4, (9, 40)).float(), torch.arange(-2, 7, dtype=torch.int32)]
    with gpu.watching(seed=order) as ran:
        compare(lambda x, label: extremes.norm(x, label, order), reference, given, gpu.device)
    assert ran is None or variants(ran) <= {"kept", "streaming"}


@pytest.mark.parametrize("width", [40, 301])
def test_a_maximum_by_a_branch_gives_its_gradient_to_the_first_that_ties(width, extremes, gpu):
    def reference(x, floor):
        both = torch.cat([floor[:, None], x[:, 1:]], 1)
        return both.gather(1, both.argmax(1, keepdim=True))[:, 0] ** 2

    torch.manual_seed(width)
    given = [torch.randint(1, 5, (20, width)).float(), torch.randint(3, 6, (20,)).float()]
    with gpu.watching(seed=width) as ran:
        compare(extremes.first_peak, reference, given, gpu.device)
    assert ran is None or variants(ran) <= {"kept", "streaming", "kept_ragged", "peeled", "ragged"}
