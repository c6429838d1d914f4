"""`score` in several real processes, after a kill, and at the full count of samples."""

import os
import signal
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_table


def test_two_processes_go_on_after_a_kill_and_score_as_one_does(quick_ranks, tmp_path):
    calls, fuse, kept = tmp_path / "calls", tmp_path / "fuse", tmp_path / "kept"

    def note(kind):
        with calls.open("a") as file:
            file.write(f"{kind} {os.getpid()}\n")

    def one_step(velocity, noise, times):
        if fuse.exists() and os.environ["RANK"] == "1" and any(kept.glob("*/000100-*")):
            os.kill(os.getpid(), signal.SIGKILL)
        note("drew")
        return noise - velocity(noise, times[0])

    class Pool(nn.Module):
        def forward(self, pixels):
            note("judged")
            return nn.functional.avg_pool2d(pixels, 4)

    def pids(kind):
        lines = map(str.split, calls.read_text().splitlines())
        return Counter(int(pid) for what, pid in lines if what == kind)

    quiet = dict(cpu=True, progress=False)
    data = dk.source(tiny_table(60), holdout=0.5)
    run = dk.fit(tiny_sit(), data, steps=3, optimizer={"lr": 0.1}, ema={"decay": 0.9}, **quiet)
    sampling = {"sampler": one_step}
    score = partial(dk.score, run, samples=1200, sampling=sampling, batch_size=100, **quiet)

    fuse.touch()
    with pytest.raises(RuntimeError, match="Process 1 died"):
        score(judge=Pool(), devices=2, out=kept)
    done = len(list(kept.glob("*/[0-9]*.safetensors")))
    assert 0 < done < 12

    fuse.unlink()
    calls.unlink()
    together = score(judge=Pool(), devices=2, out=kept)
    assert pids("drew").total() == 12 - done
    for kind in ("drew", "judged"):
        assert len(pids(kind)) == 2 and os.getpid() not in pids(kind)

    alone = score(judge=nn.AvgPool2d(4), out=tmp_path / "alone")
    difference = torch.stack(list(together.pictures)).int() - torch.stack(list(alone.pictures))
    assert difference.abs().max() <= 1
    assert together.frechet_distance == pytest.approx(alone.frechet_distance, rel=1e-4)


_PEAK = """
import resource, sys, torch, diffusion_kit as dk
from diffusion_kit.testing import tiny_table

class Halves(torch.nn.Module):
    def forward(self, x, t, condition):
        return x / 2

count, pool = int(sys.argv[1]), torch.nn.AdaptiveAvgPool2d(2)
both = dict(real=tiny_table(50, mode="RGB", size=96), judge=pool, cpu=True)
result = dk.score(Halves(), samples=count, sampling={"steps": 1}, out="kept", **both)
again = dk.score(result.save_samples(f"{count}.npz"), **both)
assert again.frechet_distance == result.frechet_distance and again.samples == count
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_fifty_thousand_samples_need_no_more_memory_than_ten_thousand(tmp_path):
    """The 40,000 more are 1.1 GB, even as uint8."""
    few, many = (
        int(subprocess.check_output([sys.executable, "-c", _PEAK, str(count)], cwd=tmp_path))
        for count in (10_000, 50_000)
    )
    print(f"Peak memory: {few / 1e6:.0f} MB and {many / 1e6:.0f} MB")
    assert many - few < 200e6
