"""Stage e: LoRAs on four models at full size, each within the card that the docs promise.

Their weights are random. Each peak is reported beside what `check --memory` expected.
"""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import diffusion_kit as dk
from diffusion_kit.config import read_config
from diffusion_kit.estimate import estimate
from diffusion_kit.testing import randomize
from diffusion_kit.tiny_pipelines import tiny_clips

from .clock import Clock
from .large_models import cap_memory, pipeline_of
from .stage import Figures, Stage, require

CONTEXT = 1e9  # bytes of a card that CUDA takes, outside torch's count


class Target(NamedTuple):
    recipe: str
    card: int  # GB
    block_swap: int
    size: tuple[int, int]
    frames: int | None = None


# As in nbs/one_card.qmd.
TARGETS = {
    "flux at 1024 px": Target("flux", 16, 22, (1024, 1024)),
    "qwen_image at 1024 px": Target("qwen_image", 24, 11, (1024, 1024)),
    "wan 14B at 49x480x832": Target("wan", 24, 32, (480, 832), 49),
    "hunyuan_video at 49x480x832": Target("hunyuan_video", 24, 32, (480, 832), 49),
}


def write_configs(pipeline: Any, folder: Path) -> None:
    """As much of `pipeline` as an estimate of its training reads."""
    for part in ("transformer", "vae"):
        (folder / part).mkdir(parents=True)
        config = json.loads(getattr(pipeline, part).to_json_string())
        (folder / part / "config.json").write_text(json.dumps(config), "utf-8")


def train(stage: Stage, target: Target) -> Figures:
    """A few updates by the target's recipe, with the card capped at the target's size."""
    if stage.tiny:
        target = target._replace(block_swap=3, size=(16, 32), frames=target.frames and 5)
    else:
        cap_memory(target.card * 1e9 - CONTEXT)
    pipeline = pipeline_of(target.recipe, stage.tiny)
    write_configs(pipeline, folder := stage.scratch / target.recipe)

    config = read_config(Path(target.recipe))
    source: Any = {"resolution": target.size, "frames": target.frames}
    config["model"] |= {"name": str(folder), "dtype": "fp8", "block_swap": target.block_swap}
    config["data"] = [{"path": "unread"} | source]
    config["cache"]["path"] = str(folder / "cache")
    del config["checkpoint"]
    expected = sum(estimate(config).values())

    model = dk.load(**config.pop("model") | {"name": pipeline})
    del config["data"]
    data = dk.source(tiny_clips(1, max(target.size), target.frames), **source)
    clock = Clock(1, 1 if stage.tiny else 2)
    config |= {"steps": clock.warmup + clock.steps, "callbacks": [clock], "log": {"level": "error"}}
    run = dk.fit(model, data, progress=False, **config)
    require(not run.skipped, f"{run.skipped} updates were not finite.")

    figures = {
        "block_swap": target.block_swap,
        "step_seconds": clock.seconds,
        "estimated_gb": expected / 1e9,
    }
    if not stage.tiny:
        figures["peak_allocated_gb"] = torch.cuda.max_memory_allocated() / 1e9
        figures["peak_reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return figures


def to_nf4(block: torch.nn.Module, device: torch.device) -> None:
    """Quantise the linear layers of `block` on `device`."""
    from bitsandbytes.nn.modules import Linear4bit

    for name, layer in list(block.named_modules()):
        if type(layer) is torch.nn.Linear and "lora_" not in name:
            sizes = (layer.in_features, layer.out_features, layer.bias is not None)
            small = Linear4bit(*sizes, compute_dtype=torch.float32, quant_type="nf4")
            small.load_state_dict(layer.state_dict())
            block.set_submodule(name, small.requires_grad_(False).to(device))


def same_gradients(stage: Stage, in_nf4: bool = False) -> Figures:
    """Real streams race, as simulated ones cannot. These blocks are quick and their copies slow."""
    results = []
    for count in (0, 6):
        sizes: Any = {"depth": 6, "width": 32 if stage.tiny else 2048, "heads": 2}
        model = dk.load("sit-nano", channels=1, lora={"rank": 2}, **sizes)
        randomize(model.denoiser.train())
        for block in model.blocks if in_nf4 else ():
            to_nf4(block, stage.device)
        dk.load(model, block_swap=count).to(stage.device)
        x = torch.linspace(-1, 1, 128, device=stage.device).view(2, 1, 8, 8)
        with sdpa_kernel(SDPBackend.MATH):  # whose backward pass is deterministic
            for _ in range(10):
                model.denoiser(x, x.new_ones(2)).square().mean().backward()
        results.append([p.grad for p in model.denoiser.parameters() if p.requires_grad])
    torch.testing.assert_close(*results, atol=0, rtol=0)
    return {"gradients": len(results[0])}


def run(stage: Stage) -> None:
    transformers.logging.set_verbosity_error()
    stage.check("block_swap keeps the gradients", same_gradients)
    if find_spec("bitsandbytes"):
        stage.check("block_swap keeps those of an nf4 base", same_gradients, True)
    else:
        stage.skip("block_swap keeps those of an nf4 base", "bitsandbytes is not installed")
    for name, target in TARGETS.items():
        figures = stage.check(name, train, target)
        if figures:  # a rehearsal has only the estimate
            peak = figures["estimated_gb" if stage.tiny else "peak_reserved_gb"]
            stage.target(f"{name} in {target.card} GB", peak, peak + CONTEXT / 1e9 <= target.card)
