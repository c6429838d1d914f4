"""Real signals finish the update, save, and leave a run that resumes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import diffusion_kit as dk
from diffusion_kit.config import fit_config, read_config
from diffusion_kit.testing import assert_same, tiny_sit, tiny_table

STOPS = [signal.SIGINT, signal.SIGTERM]
OPTIONS = dict(accumulate=2, batch_size=2, ema=0.1, cpu=True, progress=False)


def signalled(*numbers):
    """A model that gets signals between the two micro-batches of its second update."""

    def send(module, args):
        calls.append(1)
        for number in numbers if len(calls) == 3 else ():
            signal.raise_signal(number)
            time.sleep(0.3)

    model, calls = tiny_sit(), []
    model.denoiser.register_forward_pre_hook(send)
    return model


@pytest.mark.parametrize("number", STOPS)
def test_a_signal_in_mid_update_returns_a_run_that_resumes(number, tmp_path):
    handlers, options = list(map(signal.getsignal, STOPS)), OPTIONS | {"steps": 4}
    run = dk.fit(signalled(number), tiny_table(5), out=tmp_path, **options)
    assert (run.step, run.interrupted) == (2, number) and handlers == list(
        map(signal.getsignal, STOPS)
    )
    assert not (tmp_path / "final").exists() and (tmp_path / "checkpoints/step-000002").is_dir()
    resumed = dk.fit(run.model, tiny_table(5), out=tmp_path, resume=True, **options)
    assert_same(resumed, dk.fit(tiny_sit(), tiny_table(5), **options))


def test_a_second_interrupt_stops_at_once():
    with pytest.raises(KeyboardInterrupt):
        dk.fit(signalled(signal.SIGINT, signal.SIGINT), tiny_table(5), steps=99, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "setting"), [(signal.SIGINT, "devices=2"), (signal.SIGTERM, "workers=1")]
)
def test_a_signal_to_the_whole_command_saves_and_exits(number, setting, tmp_path):
    """Sent to the process group, as a terminal or a cluster's scheduler sends it."""
    tiny_table(5).to_parquet(tmp_path / "data.parquet")
    config = dict(
        model={"name": "sit-nano", "depth": 1},
        data="data.parquet",
        steps=10**6,
        out="run",
        **OPTIONS,
    )
    (file := tmp_path / "run.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "diffusion_kit", "train", file, setting]
    log = tmp_path / "run/metrics.jsonl"
    with subprocess.Popen(
        command, start_new_session=True, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            while process.poll() is None and not (
                log.exists() and log.read_text().count("\n") > 20
            ):
                time.sleep(0.05)
            time.sleep(0.3)
            os.killpg(process.pid, number)
            _, said = process.communicate(timeout=60)
        finally:
            process.kill()
    step = log.read_text().count("\n")
    assert (
        process.returncode == 128 + number
        and f"stopped at step {step} " in said
        and "Traceback" not in said
    )
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == [f"step-{step:06}"]

    longer = [setting, f"steps={step + 2}"]
    assert_same(
        *(
            fit_config(read_config(file, [*longer, f"out={tmp_path / out}"]))
            for out in ("run", "unbroken")
        )
    )
