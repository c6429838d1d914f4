"""Weigh the host memory that the processes of one `torchrun` take to load a model.

    torchrun --standalone --nproc-per-node=4 launched_memory.py FOLDER

Prints the sum of their PSS, which counts a shared page once, above what the imports took.
The processes are read one after another, so a peak may count a page twice as it becomes shared.
"""

import ctypes
import gc
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from unittest.mock import patch

import torch
import torch.distributed as dist

import diffusion_kit as dk
from diffusion_kit.tiny_pipelines import tiny_pipeline


def write_base(folder):
    """A Flux with tiny encoders, whose denoiser has about 300 MB in bf16."""
    pipeline = tiny_pipeline("flux")
    stock = pipeline.transformer
    sizes = {"num_attention_heads": 96, "num_layers": 5, "num_single_layers": 5}
    pipeline.register_modules(transformer=type(stock).from_config(stock.config, **sizes))
    pipeline.to(torch.bfloat16).save_pretrained(folder)


def pss(pids):
    reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(1024 * int(re.search(r"Pss: +(\d+)", report)[1]) for report in reports)


def peak_until(done, pids):
    peak = 0
    while not done.wait(0.1):
        peak = max(peak, pss(pids))
    return peak


def weigh(folder, options, pids):
    """The bytes of the weights, and what `pids` take at their peak and in the end."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or this load could hide in what the last one freed
    dist.barrier()
    before = pss(pids)
    dist.barrier()
    done = Event()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_until, done, pids)
        model = dk.load(folder, **options)
        for weight in model.denoiser.parameters():
            weight.data.view(torch.uint8).max()  # brings in every page
        dist.barrier()
        done.set()
    held = pss(pids)
    dist.barrier()
    size = sum(weight.nbytes for weight in model.denoiser.parameters())
    return size, max(held, peak.result()) - before, held - before


def main(folder):
    dist.init_process_group("gloo")
    is_main = dist.get_rank() == 0
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    if is_main:
        write_base(folder)
    dist.barrier()
    dk.load(folder, dtype="bf16", lora={"rank": 1})  # for its imports

    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    cases = {
        "bf16, as stored": {"dtype": "bf16"},
        "fp32": {},
        "fp8": {"dtype": "fp8", "lora": {"rank": 1}},
        "from_files in fp16": {"dtype": "fp16", "from_files": file},
    }
    for name, options in cases.items():
        for way, variables in {"each alone": {"LOCAL_WORLD_SIZE": "1"}, "shared": {}}.items():
            with patch.dict(os.environ, variables):
                size, peak, held = weigh(folder, options, pids if is_main else [])
            if is_main:
                figures = f"peak {peak / 1e6:.0f}, then {held / 1e6:.0f}"
                print(f"{name} ({size / 1e6:.0f} MB), {way}: {figures}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
