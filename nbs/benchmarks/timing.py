"What the benchmarks share: taking turns, and saying what came of it."

import os
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import pandas
import torch
from torch.profiler import ProfilerActivity, profile

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def machine() -> str:
    hardware = torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} CPU cores"
    return f"{hardware} with torch {torch.__version__}"


def now() -> float:
    "The time, once the device has caught up."
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def in_turns(variants: Mapping[str, Callable[[], Any]], rounds: int) -> Any:
    """A table of what each variant returns in each round.

    Taking turns lets a machine's drift hit all alike.
    """
    return pandas.DataFrame(
        [{name: variant() for name, variant in variants.items()} for _ in range(rounds)]
    )


def most_allocated(work: Callable[[], Any]) -> int:
    "The most bytes that `work` has added to torch's CPU memory at any one time."
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    changes = [
        (e.start_ns(), e.nbytes())
        for e in trace.profiler.kineto_results.events()
        if e.name() == "[memory]"
    ]
    return max(accumulate(size for _, size in sorted(changes)))


def spread(ratios: Any, digits: int = 2) -> str:
    "The median; and the quartiles, or the whole range of fewer than eight."
    ends = [0.25, 0.75] if len(ratios) >= 8 else [0, 1]
    middle, low, high = (
        f"{value:.{digits}f}" for value in pandas.Series(ratios).quantile([0.5, *ends])
    )
    return f"{middle}x ({low} to {high})"
