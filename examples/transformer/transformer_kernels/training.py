"""Trains the model to count.

As a script, with a file to meet at and a rank, it is one of two ranks with tensor parallelism.
"""

import sys
from contextlib import nullcontext

import torch

from transformer_kernels import ops as kernels
from transformer_kernels.model import TORCH, AdamW, Model

STEPS = 12


def loss_curve(ops, device="cpu", prepare=None, context=nullcontext, place=None):
    torch.manual_seed(0)
    model = Model(ops).to(device)
    forward = prepare(model) if prepare else model
    settings = {"lr": 1e-2}
    optimiser = (
        torch.optim.AdamW(model.parameters(), **settings)
        if ops is TORCH
        else AdamW(ops, model.parameters(), **settings)
    )
    losses = []
    for _ in range(STEPS):
        tokens = ((torch.randint(32, (8, 1)) + torch.arange(16)) % 32).to(device)
        labels = torch.where(tokens % 5 == 0, -100, (tokens + 1) % 32)
        model.zero_grad()
        with context():
            loss = forward(*(map(place, (tokens, labels)) if place else (tokens, labels)))
        loss.backward()
        optimiser.step()
        losses.append(float((loss.full_tensor() if place else loss).detach()))
    return losses


def train_on_two_ranks(store, rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))

    def shard(name, module, mesh):
        """Heads and hidden units are split between the ranks, and all else is replicated."""
        dimension = {"query": 0, "key": 0, "value": 0, "gate": 0, "up": 0, "mix": 1, "down": 1}.get(
            name.rpartition(".")[2]
        )
        if dimension is not None:
            module.weight = torch.nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(dimension)]))

    def place(tensor):
        return distribute_tensor(tensor, mesh, [Replicate()])

    found = loss_curve(kernels, prepare=lambda model: distribute_module(model, mesh, shard), place=place)
    torch.testing.assert_close(found, loss_curve(TORCH), rtol=2e-3, atol=0)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train_on_two_ranks(sys.argv[1], int(sys.argv[2]))
