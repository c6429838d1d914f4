"""Stage a: the CUDA tests, the demo in half precision, and DDP and FSDP."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import mean
from xml.etree import ElementTree

import torch

import diffusion_kit as dk
from diffusion_kit.cli import main as command_line

from . import plans
from .packages import ROOT
from .stage import Figures, Stage, require


def cuda_tests(stage: Stage) -> Figures:
    path = stage.scratch / "tests.xml"
    command = [
        sys.executable,
        "-um",
        "pytest",
        "tests/test_cuda.py",
        "-p",
        "no:cacheprovider",
        f"--junitxml={path}",
    ]
    code = subprocess.run([*command, "--verbose", "--durations=5"], cwd=ROOT).returncode
    cases = list(ElementTree.parse(path).iter("testcase"))
    failed = [
        case.attrib["name"] for case in cases if case.findall("failure") or case.findall("error")
    ]
    skipped = [case for case in cases if case.findall("skipped")]
    require(code == 0, f"{len(failed)} of {len(cases)} failed: {', '.join(failed)}")
    require(stage.tiny or len(skipped) < len(cases), "Every test was skipped.")
    return {"passed": len(cases) - len(skipped), "skipped": len(skipped)}


def demo(stage: Stage, precision: str) -> Figures:
    out = stage.scratch / precision
    overrides = [f"precision={precision}", f"out={out}", "progress=false"]
    if stage.tiny:
        overrides += [
            "steps=3",
            "batch_size=2",
            "model.depth=1",
            "schedule=null",
            "validation.seeds=1",
        ]
    command_line(["demo", *overrides], standalone_mode=False)
    shutil.copy(max(out.glob("samples/*.png")), stage.out / f"demo-{precision}.png")

    history = dk.open_run(out).history
    losses = [row["loss/denoise"] for row in history if "skipped" not in row]
    first, last = losses[0], mean(losses[-100:])
    # The demo starts as a linear denoiser, so its first loss is low. Predicting zero gives 1.7.
    has_learnt = last < min(first, 1.7 / 3)
    require(stage.tiny or has_learnt, f"The loss went only from {first:.3f} to {last:.3f}.")
    return {"first_loss": first, "last_loss": last, "skipped_updates": len(history) - len(losses)}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def exit_codes(processes: list[subprocess.Popen[bytes]], seconds: float) -> list[int | None]:
    """Waits until all have ended, one has failed, or time is up."""
    deadline = time.monotonic() + seconds
    while True:
        codes = [process.poll() for process in processes]
        if None not in codes or any(codes) or time.monotonic() > deadline:
            return codes
        time.sleep(0.1)


def parallel_plans(stage: Stage) -> Figures:
    """Every plan in one group of processes, against one process that accumulates."""
    cards = torch.cuda.device_count()
    count = max(2, cards)
    group = {
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            variables = group | {
                "RANK": rank,
                "LOCAL_RANK": rank % max(1, cards),
                "GLOO_SOCKET_IFNAME": "lo",
            }
            if (
                cards == 1
            ):  # NCCL refuses two ranks on one card of one host, so they meet as two hosts would
                variables |= {
                    "NCCL_HOSTID": f"rank-{rank}",
                    "NCCL_SOCKET_IFNAME": "lo",
                    "NCCL_IB_DISABLE": 1,
                }
            environment = os.environ | {key: str(value) for key, value in variables.items()}
            ranks.append(
                subprocess.Popen(
                    [sys.executable, "-m", plans.__name__, stage.scratch], env=environment
                )
            )
            stack.callback(ranks[-1].kill)
        start, alone = plans.weights_of(plans.fresh_model()), plans.trained(accumulate=count)
        codes = exit_codes(ranks, 600 if stage.tiny else 120)
    require(
        codes == [0] * count,
        f"The ranks' exit codes are {codes}, where None is one that hung. See log.txt.",
    )

    figures: Figures = {"ranks": count, "cards": cards}
    for plan in plans.PLANS:
        result = torch.load(stage.scratch / f"{plan}.pt")
        error = float((result["weights"] - alone).norm() / (alone - start).norm())
        require(
            result["backend"] == ("gloo" if stage.tiny else "nccl"),
            f"{plan} ran over {result['backend']}.",
        )
        require(
            error < 1e-3, f"{plan} differs from one process by {error:.1e} of the weights' change."
        )
        figures |= {"backend": result["backend"], f"{plan}_error": error}
    return figures


def run(stage: Stage) -> None:
    stage.check("ddp and fsdp", parallel_plans)
    for precision in ("bf16", "fp16"):
        stage.check(f"demo in {precision}", demo, precision)
    stage.check("tests/test_cuda.py", cuda_tests)
