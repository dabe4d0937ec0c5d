"""A small language model, written once for kbuild's operators and for plain torch's."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F


def _rope(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


def _cross_entropy(logits, label, ignore_index=-100):
    losses = F.cross_entropy(
        logits.float().flatten(0, -2), label.flatten(), ignore_index=ignore_index, reduction="none"
    )
    return losses.view(label.shape)


def _quantise(x):
    scale = x.float().abs().amax(-1).clamp(min=1e-12) / 448
    return (x.float() / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


# The same operators in plain torch.
TORCH = SimpleNamespace(
    layer_norm=lambda x, weight=None, bias=None, eps=1e-5: F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(
        x.dtype
    ),
    rms_norm=lambda x, weight=None, eps=1e-6: F.rms_norm(x.float(), x.shape[-1:], weight, eps).to(x.dtype),
    softmax=lambda x: x.float().softmax(-1).to(x.dtype),
    swiglu=lambda gate, up: (F.silu(gate.float()) * up).to(gate.dtype),
    cross_entropy=_cross_entropy,
    rope=_rope,
    quantise=_quantise,
)


class Block(nn.Module):
    def __init__(self, ops, width, head_width):
        super().__init__()
        self.ops, self.head_width = ops, head_width
        self.attention_scale, self.mlp_scale = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.attention_shift = nn.Parameter(torch.zeros(width))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x, cos, sin, mask):
        ops = self.ops
        normal = ops.layer_norm(x, self.attention_scale, self.attention_shift)
        query, key, value = (  # The heads come first, so that a matrix product can keep them sharded.
            each(normal).unflatten(-1, (-1, self.head_width)).movedim(2, 0)
            for each in (self.query, self.key, self.value)
        )
        scores = torch.einsum("hbqd,hbkd->hbqk", ops.rope(query, cos, sin), ops.rope(key, cos, sin))
        weights = ops.softmax(scores * self.head_width**-0.5 + mask)
        x = x + self.mix(torch.einsum("hbqk,hbkd->hbqd", weights, value).movedim(0, 2).flatten(2))
        normal = ops.rms_norm(x, self.mlp_scale)
        return x + self.down(ops.swiglu(self.gate(normal), self.up(normal)))


class Model(nn.Module):
    def __init__(self, ops, words=32, width=32, head_width=8, length=16, depth=2):
        super().__init__()
        self.ops = ops
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.blocks = nn.ModuleList(Block(ops, width, head_width) for _ in range(depth))
        angles = torch.arange(length)[:, None] * 100 ** (-torch.arange(0, head_width, 2) / head_width)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.mask = nn.Buffer(torch.full((length, length), -1e4).triu(1))

    def forward(self, tokens, labels):
        """The mean loss over the labels that are not -100."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin, self.mask)
        losses = self.ops.cross_entropy(self.head(self.ops.rms_norm(x)), labels)
        return losses.sum() / (labels != -100).sum()


class AdamW:
    """As torch.optim.AdamW, with `ops.adamw`."""

    def __init__(self, ops, weights, **settings):
        self.ops, self.weights, self.settings, self.steps = ops, list(weights), settings, 0
        self.means, self.squares = ([torch.zeros_like(each) for each in self.weights] for _ in range(2))

    @torch.no_grad()
    def step(self):
        self.steps += 1
        gradients = [each.grad for each in self.weights]
        self.ops.adamw.foreach(self.weights, gradients, self.means, self.squares, self.steps, **self.settings)
