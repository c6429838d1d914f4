"""The two loops that stage b measures `fit` against. Each returns the seconds of one update.

Both train the same SiT as `fit` does, in bf16 with fused AdamW, clipping and an EMA. They draw
noise on the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from .clock import now

RATE, DECAY = 1e-4, 0.9999


def flow_loss(network: Any, moments: Tensor, labels: Tensor, no_class: int) -> Tensor:
    mean, std = moments.float().chunk(2, dim=1)
    clean = 0.18215 * (mean + std * torch.randn_like(mean))
    t, noise = torch.rand(len(clean), device=clean.device), torch.randn_like(clean)
    labels = labels.masked_fill(torch.rand_like(t) < 0.1, no_class)
    noisy = clean.lerp(noise, t.view(-1, 1, 1, 1))
    return F.mse_loss(network(noisy, t, labels).float(), noise - clean)


def averaging(network: nn.Module) -> Callable[[], None]:
    weights = [weight.detach() for weight in network.parameters()]
    averages = [weight.clone() for weight in weights]
    return lambda: torch._foreach_lerp_(averages, weights, 1 - DECAY)


def timed(update: Callable[[], Any], warmup: int, steps: int) -> float:
    for _ in range(warmup):
        update()
    began = now()
    for _ in range(steps):
        update()
    return (now() - began) / steps


def bare_loop(
    sit: Any, data: TensorDataset, batch_size: int, compiled: bool, warmup: int, steps: int
) -> float:
    """The ceiling: all the data lies on the device, nothing is logged, and the host never waits."""
    moments, labels = (tensor.to(sit.device) for tensor in data.tensors)
    optimizer = torch.optim.AdamW(sit.parameters(), RATE, weight_decay=0, fused=True)
    network, average = torch.compile(sit) if compiled else sit, averaging(sit)

    def update() -> None:
        rows = torch.randint(len(labels), (batch_size,), device=labels.device)
        with torch.autocast(labels.device.type, torch.bfloat16):
            loss = flow_loss(network, moments[rows], labels[rows], sit.config.num_classes)
        loss.backward()
        nn.utils.clip_grad_norm_(sit.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average()

    return timed(update, warmup, steps)


def accelerate_script(
    sit: Any, data: TensorDataset, batch_size: int, compiled: bool, warmup: int, steps: int
) -> float:
    """As people write it: a `DataLoader`, and a loss that is read at every step."""
    on_gpu = sit.device.type == "cuda"
    accelerator = Accelerator(mixed_precision="bf16", cpu=not on_gpu)
    reading: dict[str, Any] = {"num_workers": 4, "pin_memory": True} if on_gpu else {}
    sampler = torch.utils.data.RandomSampler(
        data, num_samples=batch_size * (warmup + steps)
    )  # one long epoch
    loader = DataLoader(data, batch_size, sampler=sampler, **reading)
    optimizer = torch.optim.AdamW(sit.parameters(), RATE, weight_decay=0, fused=True)
    network, optimizer, loader = accelerator.prepare(
        torch.compile(sit) if compiled else sit, optimizer, loader
    )
    batches, average, losses = iter(loader), averaging(sit), []

    def update() -> None:
        moments, labels = next(batches)
        loss = flow_loss(network, moments, labels, sit.config.num_classes)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(sit.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average()
        losses.append(loss.item())

    return timed(update, warmup, steps)
