"""A notebook-first toolkit for diffusion training research.

This file is written by hand; the modules are exported from `nbs/`. Names load on first use,
because importing torch and diffusers takes seconds.
"""

import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .addons.contrastive import Contrastive
    from .addons.dispersive import Dispersive
    from .addons.layersync import LayerSync
    from .addons.reg import Reg
    from .addons.repa import Repa
    from .addons.sprint import Sprint
    from .addons.sra import Sra
    from .addons.tread import Tread
    from .core.encoders import Encoder
    from .core.errors import UserError
    from .core.family import Family
    from .core.hooks import after_block, before_block, block_inputs, tap
    from .core.parts import Addon, Callback, Objective, Phase
    from .core.types import Batch, Prompt, Sample, Step, Stream
    from .core.loss_weights import scheduled
    from .data.cache.cache import Cache
    from .data.chain import chain
    from .data.loader import batches
    from .data.sampler import BucketSampler
    from .data.source import source
    from .evaluate.browse import browse
    from .evaluate.compare import compare
    from .evaluate.comparison import Comparison
    from .evaluate.grid import grid
    from .evaluate.held_out import held_out_loss
    from .models.sampling.prompts import read_prompts
    from .evaluate.quality import Quality
    from .evaluate.saved import SavedRun, open_run
    from .evaluate.validate import Validate
    from .models.sampling.video import Video
    from .models.load import load
    from .models.sit import SiT
    from .objectives.decode import Decode
    from .objectives.denoise import Denoise
    from .objectives.distill import Distill
    from .optim.ema import Ema
    from .optim.groups import param_groups
    from .train.fit import fit
    from .train.monitor.profile import Profile
    from .train.run import Run
    from .train.trainer import Trainer

__all__ = [
    "Addon", "Batch", "BucketSampler", "Cache", "Callback", "Comparison", "Contrastive", "Decode", "Denoise",
    "Dispersive", "Distill", "Ema", "Encoder", "Family", "LayerSync", "Objective", "Phase", "Profile", "Prompt", "Quality",
    "Reg", "Repa", "Run", "Sample", "SavedRun", "SiT", "Sprint", "Sra", "Step", "Stream", "Trainer", "Tread", "UserError",
    "Validate", "Video", "after_block", "batches", "before_block", "block_inputs", "browse", "chain", "compare", "fit",
    "grid", "held_out_loss", "load", "open_run", "param_groups", "read_prompts", "scheduled", "source", "tap",
]

_MODULES = {
    "addons.contrastive": ["Contrastive"],
    "addons.dispersive": ["Dispersive"],
    "addons.layersync": ["LayerSync"],
    "addons.reg": ["Reg"],
    "addons.repa": ["Repa"],
    "addons.sprint": ["Sprint"],
    "addons.sra": ["Sra"],
    "addons.tread": ["Tread"],
    "core.encoders": ["Encoder"],
    "core.errors": ["UserError"],
    "core.family": ["Family"],
    "core.hooks": ["after_block", "before_block", "block_inputs", "tap"],
    "core.parts": ["Addon", "Callback", "Objective", "Phase"],
    "core.types": ["Batch", "Prompt", "Sample", "Step", "Stream"],
    "core.loss_weights": ["scheduled"],
    "data.cache.cache": ["Cache"],
    "data.chain": ["chain"],
    "data.loader": ["batches"],
    "data.sampler": ["BucketSampler"],
    "data.source": ["source"],
    "evaluate.browse": ["browse"],
    "evaluate.compare": ["compare"],
    "evaluate.comparison": ["Comparison"],
    "evaluate.grid": ["grid"],
    "evaluate.held_out": ["held_out_loss"],
    "models.sampling.prompts": ["read_prompts"],
    "evaluate.quality": ["Quality"],
    "evaluate.saved": ["SavedRun", "open_run"],
    "evaluate.validate": ["Validate"],
    "models.sampling.video": ["Video"],
    "models.load": ["load"],
    "models.sit": ["SiT"],
    "objectives.decode": ["Decode"],
    "objectives.denoise": ["Denoise"],
    "objectives.distill": ["Distill"],
    "optim.ema": ["Ema"],
    "optim.groups": ["param_groups"],
    "train.fit": ["fit"],
    "train.monitor.profile": ["Profile"],
    "train.run": ["Run"],
    "train.trainer": ["Trainer"],
}


def _imported(module: str) -> object:
    "With the garbage collector paused, since it would search the libraries' new objects again and again."
    if (name := f"{__name__}.{module}") in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()  # with the next line, this makes them old without a search
        gc.unfreeze()
        gc.enable()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("diffusion-kit")
        for module, names in _MODULES.items():
            if name in names:
                return getattr(_imported(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
