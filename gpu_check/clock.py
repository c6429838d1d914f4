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
    """Times `steps` updates after the first `warmup`, with all that `fit` does between them."""

    seconds: float  # for one update
    waiting: float  # the share of that which went on getting batches

    def __init__(self, warmup: int, steps: int) -> None:
        self.warmup, self.steps = warmup, steps

    def after_step(self, run: dk.Run) -> None:
        if run.step == self.warmup:
            self._began, self._waited = now(), run.waited
        if run.step == self.warmup + self.steps:
            elapsed = now() - self._began
            self.seconds = elapsed / self.steps
            self.waiting = (run.waited - self._waited) / elapsed
