"""The race on time to quality scores only whole runs."""

import runpy
import signal
from pathlib import Path

import pytest

import diffusion_kit as dk

BENCHMARKS = Path(__file__).parent.parent / "nbs/benchmarks"


class StopOnce(dk.Callback):
    def after_step(self, run):
        if run.step == 1:
            run.interrupted = signal.SIGINT


def test_a_stopped_run_is_refused_and_then_finished(monkeypatch):
    monkeypatch.setenv("QUICK", "1")
    monkeypatch.syspath_prepend(BENCHMARKS)
    race = runpy.run_path(str(BENCHMARKS / "race.py"))
    settings = {"model": {"name": "sit-nano", "depth": 1}, "batch_size": 2, "cpu": True}
    settings["callbacks"] = [StopOnce()]

    with pytest.raises(RuntimeError, match="was stopped"):
        race["trained"]("cifar-10", settings, seed=0)
    assert (race["trained"]("cifar-10", settings, seed=0) / "final").is_dir()
    race["_scratch"].cleanup()
