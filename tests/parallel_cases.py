"""The runs of test_parallel.py. Under torchrun, this file does them all in one process group."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import diffusion_kit as dk
from diffusion_kit.core.shards import local, whole
from diffusion_kit.testing import Interrupt, randomize, tiny_dino, tiny_sit
from diffusion_kit.tiny_pipelines import FAMILIES, randomize_lora, tiny_clips, tiny_model


def case(parallel, family="sit", devices=2, load=None, **options):
    return {
        "parallel": parallel,
        "family": family,
        "devices": devices,
        "load": load or {},
        "options": options,
    }


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LORA = {"lora": {"rank": 2}}
PROMPTS = [{"num_inference_steps": steps, "height": 8, "width": 8} for steps in (2, 2, 2, 1)]
FULL = dict(
    steps=10,
    accumulate=2,
    ema=0.5,
    clip_norm=0.3,
    log={"gradients": True},
    gradient_checkpointing=True,
)
FULL |= dict(validation={"prompts": PROMPTS, "every": 4, "at_start": True})
RULES = {"name": "sgd", "lr": 0.05, "momentum": 0.5, "weight_decay": 0.1, "layer_decay": 0.9}
RULES["rules"] = [("blocks.0.attn", 0.02), {"match": "blocks.3.ff", "freeze": True}]
ADDONS = ["tread", "sra", "layersync", "dispersive", "contrastive", "repa"]
SPLIT = ("tensor", "pipeline")
CASES = {
    **{
        f"{plan}-sit": case(plan, addons=ADDONS, optimizer=RULES, **FULL)
        for plan in ("ddp", "fsdp", "tensor")
    },
    "pipeline-sit": case("pipeline", "plain", addons=["contrastive"], optimizer=RULES, **FULL),
    **{
        f"{plan}-lora": case(plan, "plain", load=LORA, clip_value=0.01)
        for plan in ("ddp", "fsdp", *SPLIT)
    },
    **{f"fsdp-{name}": case("fsdp", name, addons=["tread"]) for name in FAMILIES[1:]},
    **{f"fsdp-{name}": case("fsdp", name) for name in ("latte", "sdxl")},
    **{
        f"{plan}-{name}": case(plan, name, accumulate=3)
        for plan in SPLIT
        for name in ("wan", "hunyuan_video", "video")
    },
    **{
        f"{plan}-{name}-lora": case(plan, name, load=LORA)
        for plan in SPLIT
        for name in ("wan", "hunyuan_video")
    },
    **{
        f"{plan}-reg": case(plan, addons=["reg", "sprint"], validation=FULL["validation"])
        for plan in ("fsdp", "tensor")
    },
    "fsdp-distill": case("fsdp", objective={"name": "distill", "num_inference_steps": 2}),
    "hybrid": case({"name": "fsdp", "shards": 2}, devices=4, addons=["sra"], **FULL),
    "fsdp+tensor": case({"name": "fsdp", "tensor": 2}, devices=4, addons=["sra", "tread"], **FULL),
    "ddp+tensor": case({"tensor": 2}, "hunyuan_video", devices=4, addons=["repa"]),
    "ddp+pipeline": case({"pipeline": 2}, "plain", devices=4, **FULL),
    "tensor+pipeline": case({"tensor": 2, "pipeline": 2}, "wan", devices=4, **FULL),
    "four-stages": case("pipeline", "hunyuan_video", devices=4, load=LORA, accumulate=4),
}
# These round in ways that depend on the order of sums, so only their losses are compared.
LOOSE = {
    **{
        f"{plan}-bf16": case(plan, "wan", load=LORA | {"dtype": "bf16"}, ema=0.5)
        for plan in ("fsdp", *SPLIT)
    },
    "fsdp-widened": case("fsdp", "wan", load={"dtype": "bf16"}),
    "fsdp-autocast": case("fsdp", precision="bf16", addons=["sra"], validation=FULL["validation"]),
    "fsdp-fp8": case("fsdp", "flux", load=LORA | {"dtype": "fp8"}),
    **{f"{plan}-mixture": case(plan, "mixture") for plan in ("fsdp", *SPLIT)},
    **{f"{plan}-spectral": case(plan, "spectral") for plan in ("fsdp", "tensor")},
    "fsdp-compile": case("fsdp", "plain", compile={"backend": "aot_eager"}),
    **{
        f"{plan}-muon": case(plan, "plain", optimizer={"name": "muon", "lr": 0.01})
        for plan in ("fsdp", *SPLIT)
    },
}
ADAM = dict(steps=4, optimizer={"lr": 0.01, "eps": 1e-3}, ema=0.5, checkpoint={"every": 1})
RESUMED = {
    "fsdp-resumed": case("fsdp", addons=["sra"], **ADAM),
    **{f"{plan}-resumed": case(plan, "plain", **ADAM) for plan in SPLIT},
    "fsdp+tensor-resumed": case({"name": "fsdp", "tensor": 2}, devices=4, **ADAM),
    "ddp+pipeline-resumed": case({"pipeline": 2}, "plain", devices=4, **ADAM),
}
ALL = CASES | LOOSE | RESUMED
# These repeat a plan on one more model. `make sweep` runs them, and CI the others.
SWEPT = {
    f"fsdp-{name}"
    for name in ("sd3", "flux2", "qwen_image", "z_image", "hunyuan_video", "ltx", "latte")
}
SWEPT |= {
    f"{plan}-{name}"
    for plan in SPLIT
    for name in ("video", "wan-lora", "hunyuan_video-lora", "mixture")
}
SWEPT |= {
    "fsdp-compile",
    "fsdp-dit",
    "fsdp-spectral",
    "pipeline-hunyuan_video",
    "ddp+tensor",
    "four-stages",
    "tensor+pipeline",
    "tensor-spectral",
    "tensor-hunyuan_video",
    "ddp+pipeline",
    "fsdp+tensor",
}  # the last two run in CI as resumed cases


def build(family, options):
    if family in ("plain", "video", "mixture"):
        model = tiny_sit(
            depth=4, channels=3, temporal=family == "video", mixture=2 * (family == "mixture")
        )
        randomize(model.denoiser)
    elif family == "spectral":
        model = tiny_sit(depth=4, channels=3, spectral=True, conv_width=4)
    elif (
        family == "sit"
    ):  # a mixture on random weights magnifies rounding from one update to the next
        model = tiny_model(family, mixture=0)
    else:
        model = tiny_model(family, **({"prediction": None} if family in ("latte", "sdxl") else {}))
    return randomize_lora(dk.load(model, **options))


class Watch(dk.Callback):
    """Keeps the first update's gradients, and the share of the weights that this process holds."""

    def before_fit(self, run):
        self.seen = torch.zeros(2)
        self.gradients, named = {}, list(run.model.denoiser.named_parameters())
        self.held = sum(local(p).untyped_storage().nbytes() for _, p in named)

        def keep(*_):
            self.gradients = self.gradients or {
                n: whole(p.grad).clone() for n, p in named if p.grad is not None
            }

        run.on_exit(register_optimizer_step_pre_hook(keep).remove)
        if run.plan.mesh.plans:
            with pytest.raises(dk.UserError, match="only a piece"):
                run.model.save(run.out / "early")

    def after_step(self, run):
        self.seen += run.is_main

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Unseeded(dk.Addon):
    """Its head differs between processes."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([1.0 + int(os.environ.get("RANK", 0))]))

    def losses(self, model, step):
        return {"own": (self.scale * step.prediction).square().mean()}


def train(name, out, replicas=None, stop=None):
    """Train the case in this group of processes.

    Given its `replicas`, train it in one process that accumulates for them.
    """
    spec, watch = ALL[name], Watch()
    options = (
        dict(steps=2, batch_size=3, optimizer={"name": "sgd", "lr": 0.05}, accumulate=1)
        | spec["options"]
    )
    encoder = {
        "repa": {"encoder": tiny_dino(), "head_width": 8},
        "reg": {"encoder": tiny_dino(), "head_width": 8},
    }
    options["addons"] = [
        {"name": addon} | encoder.get(addon, {}) for addon in options.get("addons", ())
    ]
    options["addons"] += [Unseeded()] * (name == "fsdp-sit")
    if name in RESUMED and not stop:  # the run's folder has it, which only the main process reads
        del options["checkpoint"]
    options |= (
        {"accumulate": options["accumulate"] * replicas}
        if replicas
        else {"parallel": spec["parallel"]}
    )
    model = build(spec["family"], spec["load"])
    frames = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3, "video": 2}.get(spec["family"])
    data = [
        dk.source(tiny_clips(10, 8, frames), holdout=0.3),
        dk.source(tiny_clips(2, 16)),
    ]  # uneven buckets
    options |= dict(callbacks=[watch, Interrupt(stop)], cache=model.vae and out.parent / "cache")
    run = dk.fit(model, data, out=out, resume=True, cpu=True, progress=False, **options)
    kept = {
        "weights": model.denoiser.state_dict(),
        "ema": run.ema and run.ema.weights,
        "history": run.history,
    }
    return kept | vars(watch) | {"world_size": run.world_size, "replicas": run.plan.mesh.replicas}


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in names:
        print(name, file=sys.stderr)
        if name in RESUMED:
            train(name, Path(folder, f"{name}-half"), stop=2)
        torch.save(
            train(name, Path(folder, name)),
            Path(folder, f"{name}.{torch.distributed.get_rank()}.pt"),
        )
