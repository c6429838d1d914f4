"""Stage b: SiT-B/2 at batch 256 on 32x32x4 latents, in bf16, from the cache."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode
from transformers import Dinov2Config, Dinov2Model

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, randomize, tiny_dino, tiny_table
from diffusion_kit.train.supply import reading_of

from .clock import Clock
from .rivals import DECAY, RATE, accelerate_script, bare_loop, timed
from .stage import Figures, Stage, require

# Dense bf16 TFLOPs by the maker's data sheets. The first that is in the card's name counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}
ADDONS = ("tread", "reg", "sprint")


def peak(stage: Stage) -> Figures:
    side = 64 if stage.tiny else 8192
    matrix = torch.randn(side, side, device=stage.device, dtype=torch.bfloat16)
    measured = 2 * side**3 / timed(lambda: matrix @ matrix, warmup=5, steps=20) / 1e12
    card = "" if stage.tiny else torch.cuda.get_device_name()
    stated = next((tflops for name, tflops in PEAKS.items() if name in card), None)
    source = "data sheet" if stated else "a matrix product"
    return {
        "peak_tflops": float(stated or measured),
        "according_to": source,
        "matrix_product_tflops": measured,
    }


class Flops(dk.Callback):
    """Counts the operations of the second update, whose time is not taken."""

    def after_step(self, run: dk.Run) -> None:
        if run.step == 1:
            self._counting = ExitStack()
            self._counter = self._counting.enter_context(FlopCounterMode(display=False))
            run.on_exit(self._counting.close)
        if run.step == 2:
            self._counting.close()
            self.total: int = self._counter.get_total_flops()


class Bench:
    """The model, the data and the sizes that every contender gets."""

    def __init__(self, stage: Stage, peak_tflops: float) -> None:
        self.stage, self.peak_tflops = stage, peak_tflops
        self.flops: dict[str | None, int] = {}  # of one update, by add-on
        self.reading: dict[
            tuple[str, ...], float
        ] = {}  # seconds for one batch, by the encoders that it is from
        self.worst_wait = 0.0
        self.cache = {"path": stage.scratch / "cache", "dtype": "fp16"}
        self.warmup, self.steps = (2, 1) if stage.tiny else (20, 40)
        self.batch_size, self.side, self.count = (4, 32, 8) if stage.tiny else (256, 256, 1024)
        self.shape: dict[str, Any] = {"depth": 3, "width": 16, "heads": 2} if stage.tiny else {}
        pictures = tiny_table(self.count, list(map(str, range(1000))), "RGB", 16)
        self.data = dk.source(pictures, resolution=(self.side, self.side))
        # The encoders only fill the cache, so just the shapes of their results matter.
        blocks = {
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
        }
        vae = AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=2, **blocks)
        self.dino = tiny_dino() if stage.tiny else Dinov2Model(Dinov2Config(num_hidden_layers=1))
        self.fresh = dk.load(
            "sit-nano" if self.shape else "sit-b", self.data, vae=vae, patch_size=2, **self.shape
        )
        randomize(
            self.fresh.denoiser
        )  # a fresh SiT is mostly zeros, which a card multiplies faster

    def model(self) -> dk.Family:
        return copy.deepcopy(self.fresh)

    def figures(self, seconds: float, addon: str | None = None) -> Figures:
        figures = {"step_ms": 1000 * seconds, "samples_per_second": self.batch_size / seconds}
        if addon in self.flops:
            figures["gflops_per_sample"] = self.flops[addon] / self.batch_size / 1e9
            figures["share_of_peak"] = self.flops[addon] / seconds / (1e12 * self.peak_tflops)
        return figures

    def fit(self, stage: Stage, addon: str | None, compiled: bool) -> Figures:
        settings: dict[str, Any] = {"name": addon}
        if addon == "reg":
            settings |= {"encoder": self.dino, "head_width": 8 if stage.tiny else 2048}
        clock, flops = Clock(self.warmup, self.steps), Flops()
        stop = Interrupt(self.warmup + self.steps)  # before the end, which would export a gigabyte
        run = dk.fit(
            self.model(),
            self.data,
            steps=stop.step + 1,
            batch_size=self.batch_size,
            optimizer={"name": "adamw", "lr": RATE},
            ema={"decay": DECAY, "warmup": True},
            clip_norm=1.0,
            addons=[settings] if addon else [],
            callbacks=[clock, stop] if compiled else [flops, clock, stop],
            precision="bf16",
            tf32=True,
            compile=compiled,
            cache=self.cache,
            out=stage.scratch / f"{addon}-{compiled}",  # so that its logs count
            checkpoint=False,
            progress=False,
        )
        require(not run.skipped, f"{run.skipped} updates were not finite.")
        if not compiled:
            self.flops[addon] = flops.total
        # Batches that were read during the warm-up would hide a reader that is a little too slow
        # for a long run.
        reading = self.seconds_to_read(run)
        waiting = max(clock.waiting, 1 - clock.seconds / reading)
        self.worst_wait = max(self.worst_wait, waiting)
        stage.target(
            "under 2% of the time waiting for data, at worst",
            self.worst_wait,
            self.worst_wait < 0.02,
        )
        return self.figures(clock.seconds, addon) | {
            "read_ms": 1000 * reading,
            "waiting_for_data": waiting,
        }

    def seconds_to_read(self, run: dk.Run) -> float:
        """The time for one batch, from a reader like that of `run` with nothing else to do."""
        encoders = tuple(run.encoded)
        if encoders not in self.reading:
            options = reading_of(run.settings, self.stage.device)
            options.update(addons=run.settings.addons, cache=self.cache)
            batches = dk.batches(self.data, self.batch_size, model=run.model, **options)
            self.reading[encoders] = timed(partial(next, batches), self.warmup, self.steps)
        return self.reading[encoders]

    def rival(self, stage: Stage, loop: Callable[..., float], compiled: bool) -> Figures:
        moments = torch.randn(self.count, 8, self.side // 8, self.side // 8, dtype=torch.float16)
        data = TensorDataset(moments, torch.arange(self.count) % 1000)
        sit = self.model().denoiser.to(stage.device)
        return self.figures(loop(sit, data, self.batch_size, compiled, self.warmup, self.steps))


def compare_loops(stage: Stage, bench: Bench, compiled: bool) -> None:
    mode = "compiled" if compiled else "eager"
    ours = stage.check(f"fit, {mode}", bench.fit, None, compiled)
    bare = stage.check(f"bare loop, {mode}", bench.rival, bare_loop, compiled)
    stage.check(f"accelerate script, {mode}", bench.rival, accelerate_script, compiled)
    if ours and bare:
        ratio = ours["step_ms"] / bare["step_ms"]
        stage.target(f"at most 1.02x the bare loop's time, {mode}", ratio, ratio <= 1.02)
    if compiled and "share_of_peak" in ours:
        stage.target(
            "at least 40% of peak, compiled", ours["share_of_peak"], ours["share_of_peak"] >= 0.4
        )


def run(stage: Stage) -> None:
    if stage.tiny:  # trace as on a GPU, and spare the minutes that generating C++ would take
        torch.compile = partial(torch.compile, backend="eager")
    torch.set_float32_matmul_precision("high")  # TF32 for the rivals too
    bench = Bench(stage, stage.check("peak", peak)["peak_tflops"])
    for compiled in (False, True):
        compare_loops(stage, bench, compiled)
        for addon in ADDONS:
            stage.check(
                f"fit with {addon}, {'compiled' if compiled else 'eager'}",
                bench.fit,
                addon,
                compiled,
            )
