"""`make gpu-check`, rehearsed on the CPU at a tiny size."""

import json
import os
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import psutil
import pytest
from PIL import Image

from diffusion_kit.testing import tiny_dino, tiny_table
from gpu_check import packages
from gpu_check.__main__ import STAGES, run_until, seconds_for
from gpu_check.stage import Stage

ROOT = Path(__file__).parent.parent


def make(out, *settings):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={out}", *settings]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def stages_in(out):
    return json.loads((out / "report.json").read_text())["stages"]


def rehearsed(stage, out, *settings):
    result = make(out, "REHEARSE=1", f"STAGES={stage}", *settings)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {check["status"] for check in stages_in(out)[stage]["checks"].values()} == {"passed"}
    return stages_in(out)[stage]


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    result = make(tmp_path / "out")
    assert result.returncode and "no GPU" in result.stderr and not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "report.json").write_text("[1]")
    result = make(tmp_path, "REHEARSE=1")
    assert result.returncode and "holds other files" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]


def test_each_stage_has_under_eight_minutes_and_all_have_twenty_seven():
    for chosen in (some for count in range(1, 6) for some in combinations(STAGES, count)):
        shares, left = [STAGES[stage][1] for stage in chosen], 27 * 60
        for place in range(len(shares)):  # even if every one hangs
            limit = seconds_for(shares[place:], left, 27)
            assert 60 * shares[place] - 1 < limit < 8 * 60
            left -= limit
        assert left > -1e-6


def test_a_check_that_raises_is_recorded_and_stops_no_other(tmp_path):
    stage = Stage(tmp_path, tmp_path, tiny=True, data=None, encoder="")
    assert stage.check("first", lambda stage: 1 / 0) == {}
    assert stage.check("second", lambda stage, size: {"size": size}, 3) == {"size": 3}
    with pytest.raises(SystemExit):
        stage.check("third", lambda stage: sys.exit(1))
    first, second, third = json.loads((tmp_path / "results.json").read_text())["checks"].values()
    assert (first["status"], second["status"], third["status"]) == (
        "failed",
        "passed",
        "unfinished",
    )
    assert first["error"] == "ZeroDivisionError: division by zero" and second["size"] == 3


def test_a_stage_that_runs_out_of_time_leaves_no_process(tmp_path):
    assert run_until(["sh", "-c", "sleep 60 & echo $!; wait"], 1, tmp_path / "log") is None
    child = int((tmp_path / "log").read_text())
    running = [process for process in psutil.process_iter() if process.pid == child]
    assert all(
        process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(running, 2)[1]
    )


def test_a_failed_stage_stops_no_other_and_a_later_call_adds_to_the_report(tmp_path):
    for stages in ("a c", "d"):
        assert make(tmp_path, "REHEARSE=1", f"STAGES={stages}", "MINUTES=0.001").returncode
    assert {
        stage: result["error"][:13] for stage, result in stages_in(tmp_path).items()
    } == dict.fromkeys("acd", "Stopped after")


def test_versions_are_held_to_their_floors():
    assert packages.release("2.11.0+cu130") == (2, 11, 0) and packages.has("torch", "2.11")
    assert (
        not packages.has("torch", "99")
        and not packages.has("no-such-package")
        and not packages.missing()
    )


@pytest.mark.slow
def test_stage_a(tmp_path):
    checks = rehearsed("a", tmp_path)["checks"]
    assert checks["ddp and fsdp"]["ranks"] == 2 and checks["tests/test_cuda.py"]["skipped"] > 20
    assert (
        Image.open(tmp_path / "demo-bf16.png").size == Image.open(tmp_path / "demo-fp16.png").size
    )


@pytest.mark.sweep
def test_stage_b(tmp_path):
    stage = rehearsed("b", tmp_path)
    flops = {
        name: 1e9 * check.get("gflops_per_sample", 0) for name, check in stage["checks"].items()
    }
    assert len(flops) == 13 and len(stage["targets"]) == 4

    # Three blocks of width 16 on four tokens.
    # Forward and backward take six operations for each weight and token.
    blocks, time_embedding = 3 * (4 * 12 + 6) * 16**2, 256 * 16
    assert flops["fit, compiled"] == pytest.approx(6 * blocks + 4 * time_embedding, rel=0.08)
    assert flops["fit with tread, eager"] < flops["fit, eager"] < flops["fit with reg, eager"]


@pytest.mark.sweep
def test_stage_c(tmp_path):
    stage = rehearsed("c", tmp_path)
    assert [len(check["size"]) for check in stage["checks"].values()] == [2, 2, 2, 3] and len(
        stage["targets"]
    ) == 1


@pytest.mark.sweep
def test_stage_e(tmp_path):
    stage = rehearsed("e", tmp_path)
    assert len(stage["checks"]) == 5 and len(stage["targets"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("has_encoder", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_stage_d(has_encoder, tmp_path):
    tiny_table(40, mode="RGB").to_parquet(tmp_path / "data.parquet")
    if has_encoder:
        tiny_dino().save_pretrained(tmp_path / "dino")
    settings = [f"DATA={tmp_path / 'data.parquet'}", f"ENCODER={tmp_path / 'dino'}"]
    (race,) = rehearsed("d", tmp_path / "out", *settings)["checks"].values()
    assert race["with_reg"] == has_encoder and race["speedrun_frechet_distance"] > 0
    assert len(list(tmp_path.glob("out/quality-*.png"))) == 2
