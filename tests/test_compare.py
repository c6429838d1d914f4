"""`compare` over real processes, and with teachers among its judges."""

import json
import linecache
import os
import signal
import sys
import time

import pytest
from torch import nn

import diffusion_kit as dk
from diffusion_kit.testing import tiny_dino, tiny_sit, tiny_table

SMALL = {"name": "sit-nano", "depth": 2, "width": 16, "heads": 2}
CELL = """
import os
import diffusion_kit as dk

class Shrink(dk.Addon):
    def losses(self, model, step):
        return {"shrink": step.prediction.square().mean()}

class Sign(dk.Callback):
    def after_step(self, run):
        run.log(pid=os.getpid(), processes=run.world_size)
"""


def compared(variants, **changes):
    options = dict(steps=4, every=2, batch_size=4, optimizer={"lr": 0.01}, ema=0.5, seeds=2)
    options |= dict(quality={"samples": 8}, judges=[nn.AvgPool2d(4)], sampling={"steps": 2})
    options |= dict(
        validation={"prompts": {"steps": 1, "label": 0}, "levels": 1}, cpu=True, progress=False
    )
    return dk.compare(variants, SMALL, dk.source(tiny_table(24), holdout=0.4), **options | changes)


@pytest.fixture
def cell(monkeypatch):
    """The variables of `CELL`, run as a notebook runs it: in `__main__`, and with no file."""
    monkeypatch.setitem(
        linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(True), "<cell>")
    )
    scope = {"__name__": "__main__"}
    exec(compile(CELL, "<cell>", "exec"), scope)
    for name in ("os", "dk", "Shrink", "Sign"):
        monkeypatch.setattr(sys.modules["__main__"], name, scope[name], raising=False)
    return scope


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_runs_in_other_processes_are_the_same_runs(cell, tmp_path):
    variants = {
        "baseline": {},
        "shrink": {"addons": [cell["Shrink"]()]},
        "hot": {"optimizer": {"lr": 1e30}},
    }
    alone, spread = (
        compared(variants, callbacks=[cell["Sign"]()], at_once=count, out=tmp_path / str(count))
        for count in (1, 2)
    )
    scores = ["frechet_distance", "held_out_loss"]
    assert spread.curves[scores].to_numpy() == pytest.approx(alone.curves[scores], rel=1e-3)
    assert list(spread.diverged) == list(alone.diverged) == ["hot"]
    rows = [run.history[-1] for seeds in spread.runs.values() for run in seeds.values()]
    assert os.getpid() not in {row["pid"] for row in rows}
    assert {row["processes"] for row in rows} == {1}
    assert "shared a CPU" in repr(spread) and "shared a CPU" not in repr(alone)

    # Either can resume the other's run, and both have saved the cell's code.
    here, there = (each.runs["shrink"][1].out for each in (alone, spread))
    facts = [json.loads((out / "run.json").read_text())["identity"] for out in (here, there)]
    assert here.name == there.name and facts[0] == facts[1]
    assert any("class Shrink" in file.read_text() for file in there.glob("saved_code/*.py"))


class InterruptsCaller(dk.Callback):
    """As a person who presses Ctrl-C once, during the second update of the first seed."""

    def __init__(self, caller):
        self.caller = caller

    def after_step(self, run):
        if run.step != 2:
            return
        arrived = run.out / "arrived"
        arrived.touch()
        deadline = time.monotonic() + 60
        while run.settings.seed == 0 and len(list(run.out.parent.glob("*/arrived"))) < 2:
            assert time.monotonic() < deadline, "The other run never ran beside this one."
            time.sleep(0.05)
        if run.settings.seed == 0:
            time.sleep(0.5)  # for the caller to hear that both have started
            os.kill(self.caller, signal.SIGINT)
        while not run.interrupted and time.monotonic() < deadline:
            time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
def test_an_interrupt_leaves_a_checkpoint_of_each_run_under_way(tmp_path):
    variants = {"baseline": {"callbacks": [InterruptsCaller(os.getpid())]}}
    with pytest.raises(KeyboardInterrupt, match="Run this again"):
        compared(variants, at_once=2, out=tmp_path)
    assert [path.name for path in tmp_path.glob("*/checkpoints/*")] == ["step-000002"] * 2

    resumed = compared(variants, out=tmp_path)
    unbroken = compared({"baseline": {}})
    assert resumed.table["quality"].item() == pytest.approx(unbroken.table["quality"].item(), 1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("plan", ["fsdp", pytest.param("pipeline", marks=pytest.mark.sweep)])
def test_a_sharded_run_is_scored_with_its_whole_weights(plan):
    sharded = {"devices": 2, "parallel": plan, "accumulate": 1 if plan == "fsdp" else 2}
    variants = {"one": {"accumulate": 2}, "two": sharded}
    result = compared(variants, seeds=1, optimizer={"name": "sgd", "lr": 0.5})
    one, two = (list(rows["frechet_distance"]) for _, rows in result.curves.groupby("variant"))
    assert two == pytest.approx(one, rel=1e-2) and one[0] != pytest.approx(one[1], rel=3e-2)


def test_a_teacher_that_is_named_as_a_judge_is_pointed_out(caplog):
    dino = tiny_dino()
    variants = {"baseline": {}, "repa": {"addons": [dk.Repa(dino, head_width=8)]}}
    judges = {"dino": {"encoder": dino, "side": 28}, "pixels": nn.AvgPool2d(4)}
    result = compared(variants, judges=judges, seeds=1)
    assert result.protocol.pupils == {"dino": ["repa"], "pixels": []}
    for text in (caplog.text, repr(result), result.to_latex(), dk.browse(result).screen.value):
        assert "a teacher of repa" in text

    by_pixels = compared(variants, seeds=1).table
    for key in ("quality", "recall"):
        assert list(result.table[f"{key}/pixels"]) == list(by_pixels[key])


@pytest.mark.sweep
def test_the_default_judge_gives_way_to_a_teacher_of_its_line():
    variants = {"baseline": {}, "repa": {"addons": [dk.Repa(tiny_dino(), head_width=8)]}}
    options = dict(judges=None, seeds=1, quality=dk.Quality(8, side=32))
    assert list(compared(variants, **options).protocol.judges) == ["resnet-50 at 32 px"]
    del variants["repa"]
    assert list(compared(variants, **options).protocol.judges) == ["dinov2-small at 28 px"]


class Normed(nn.Module):
    """A network of the user's own, with running statistics."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1))

    def forward(self, x, t, condition):
        return self.layers(x * t.view(-1, 1, 1, 1))


class Anneals(dk.Callback):
    def after_step(self, run):
        run.model.prediction.sigma_data *= 1.2


TRICKS = {
    "reg": lambda: {"addons": ["tread", dk.Reg(tiny_dino(), head_width=8)]},
    "lora": lambda: {"model": {"name": tiny_sit(), "lora": {"rank": 2}}},
    "schedule-free": lambda: {"optimizer": {"name": "schedulefree", "lr": 0.01}, "ema": None},
    "bf16": lambda: {"trainable_dtype": "bf16", "precision": "bf16"},
    "prediction": lambda: {"model": {"prediction": "edm"}, "callbacks": [Anneals()]},
    "distill": lambda: {"model": tiny_sit(), "objective": "distill"},
    "own network": lambda: {"model": lambda seed: Normed(), "checkpoint": False},
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", TRICKS)
def test_stored_weights_score_as_the_live_model_did(name):
    trick = TRICKS[name]()
    live = dk.Quality(8, every=2, encoder=nn.AvgPool2d(4), sampling={"steps": 2})
    trick["callbacks"] = [*trick.get("callbacks", []), live]
    result = compared({name: trick}, seeds=1)
    history = dk.open_run(result.runs[name][0].out).history
    logged = [row["frechet_distance"] for row in history[1::2]]
    assert list(result.curves["frechet_distance"]) == pytest.approx(logged, rel=1e-4)
    assert logged[0] != pytest.approx(logged[1], rel=1e-3)


def _compare_into(file):
    with file.open("w") as stream:
        os.dup2(stream.fileno(), 2)
        assert compared({"baseline": {}}, seeds=1).table["peak_mb"].item() > 0


@pytest.mark.slow
def test_tracing_the_memory_prints_nothing(processes, tmp_path):
    """torch's allocator warns once in a process, and straight to its standard error."""
    process = processes.Process(target=_compare_into, args=(tmp_path / "stderr",))
    process.start()
    process.join()
    assert process.exitcode == 0 and "CPUAllocator" not in (tmp_path / "stderr").read_text()
