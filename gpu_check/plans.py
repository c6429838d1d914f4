"""What each rank of stage a runs.

The main one writes the weights of each plan to the folder that it is given.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_table

PLANS = ("ddp", "fsdp")


def fresh_model() -> dk.Family:
    return tiny_sit(depth=4)


def weights_of(model: dk.Family) -> Tensor:
    return torch.cat([weight.detach().cpu().flatten() for weight in model.denoiser.parameters()])


def trained(**options: Any) -> Tensor:
    options |= {
        "steps": 4,
        "batch_size": 3,
        "optimizer": {"name": "sgd", "lr": 0.05},
        "clip_norm": 0.5,
    }
    run = dk.fit(
        fresh_model(),
        tiny_table(29),
        addons=["tread", "sra"],
        tf32=False,
        progress=False,
        **options,
    )
    return weights_of(run.model)


if __name__ == "__main__":
    for plan in PLANS:
        result = {
            "weights": trained(parallel=plan),
            "backend": str(torch.distributed.get_backend()),
        }
        if torch.distributed.get_rank() == 0:
            torch.save(result, Path(sys.argv[1], f"{plan}.pt"))
    torch.distributed.destroy_process_group()
