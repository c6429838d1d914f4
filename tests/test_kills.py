"""A run killed at any moment resumes from its last checkpoint, and ends as an unbroken one does."""

import random
import signal
import time

import pytest

import diffusion_kit as dk
from diffusion_kit.models.checkpoints.listing import checkpoints_in, step_of
from diffusion_kit.models.checkpoints.storage import damage
from diffusion_kit.testing import assert_same, tiny_sit, tiny_table


class Start(dk.Callback):
    def before_fit(self, run):
        self.step = run.step


def train(out, *callbacks):
    data = [
        dk.source(tiny_table(9), flip=True, holdout=0.2),
        dk.source(tiny_table(3), resolution=(4, 8), crop="random"),
    ]
    return dk.fit(
        tiny_sit(),
        data,
        steps=10,
        batch_size=2,
        accumulate=2,
        optimizer={"lr": 0.01},
        schedule={"name": "cosine", "warmup": 2},
        ema=0.5,
        addons=["tread"],
        callbacks=callbacks,
        validation={"prompts": {"num_inference_steps": 1}, "every": 5, "levels": 1},
        checkpoint={"every": 2, "keep": 1},
        out=out,
        resume=True,
        cpu=True,
        progress=False,
    )


def results(out):
    files = ["metrics.jsonl", "samples.png", "samples/*", "final/*", "raw/*"]
    return {
        path.relative_to(out): path.read_bytes() for pattern in files for path in out.glob(pattern)
    }


def started(processes, out):
    """The process, once it has claimed its folder."""
    (process := processes.Process(target=train, args=(out,))).start()
    while process.is_alive() and not out.exists():
        time.sleep(0.001)
    return process


def saving(out):
    return any(out.glob("checkpoints/.*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "while_saving"), [(8, 3), pytest.param(24, 8, marks=pytest.mark.sweep)]
)
def test_killed_runs_end_as_an_unbroken_one(count, while_saving, processes, tmp_path):
    process, began = started(processes, tmp_path / "timed"), time.monotonic()
    process.join()
    seconds = time.monotonic() - began
    unbroken = train(tmp_path / "unbroken")
    rng = random.Random(0)

    kills = []
    for attempt in range(10 * count):
        process = started(processes, out := tmp_path / str(attempt))
        time.sleep(rng.uniform(0, seconds))
        while (
            sum(torn for _, torn in kills) < while_saving and process.is_alive() and not saving(out)
        ):
            pass
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            assert process.exitcode == 0  # it had finished
            continue

        found, logged = checkpoints_in(out), out / "metrics.jsonl"
        last = step_of(found[-1]) if found else 0
        assert (
            not any(map(damage, found))
            and last >= (logged.exists() and logged.read_text().count("\n")) - 2
        )
        kills.append((last, saving(out)))

        assert_same(train(out, start := Start()), unbroken)
        assert start.step == last and results(out) == results(unbroken.out)
        assert list(map(step_of, checkpoints_in(out))) == [10] and not any(out.rglob("*.partial"))
        if len(kills) >= count and len(set(kills)) > 3:
            break
    print("Last checkpoint, and whether one was half written:", kills)
    assert (
        len(kills) >= count
        and sum(torn for _, torn in kills) >= while_saving
        and len(set(kills)) > 3
    )
