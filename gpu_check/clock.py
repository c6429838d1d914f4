"""Timing work on a device that runs behind its host."""

import time

import torch

import diffusion_kit as dk


def now() -> float:
    """The time, once the device has caught up."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(dk.Callback):
    """Times the updates that follow the first `warmup`, with everything that `fit` does between them."""

    seconds: float  # for one update
    waiting: float  # the share of that which went on getting batches

    def __init__(self, warmup: int) -> None:
        self.warmup = warmup

    def after_step(self, run: dk.Run) -> None:
        if run.step == self.warmup:
            self._began, self._waited = now(), run.waited
        if run.step == run.steps:
            elapsed = now() - self._began
            self.seconds = elapsed / (run.steps - self.warmup)
            self.waiting = (run.waited - self._waited) / elapsed
