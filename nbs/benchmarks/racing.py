"Time whole programs on a machine that is not quiet. Linux only."

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

STOPWATCH = Path(__file__).with_name("stopwatch.py").absolute()
TURN = 0.1  # seconds


@dataclass
class Entrant:
    arguments: list[str]  # a script or a module, and what it is told
    environment: dict[str, str] = field(default_factory=dict)
    turns: float = 1  # in each round; more for a longer job, so that all end at about one time
    seed: int = 0


@dataclass
class Result:
    folder: Path  # in which it ran
    seconds: float  # of CPU time, from launch to exit, with that of any processes that it started
    updates: list[float]  # CPU time at the end of each
    peak: int  # resident bytes
    shapes: list[list[int]]  # of the weights that it trained


def _start(entrant: Entrant, folder: Path) -> subprocess.Popen:
    "Launch `entrant`, stopped, on one thread of the CPU and with empty caches."
    folder.mkdir(parents=True)
    alike = {
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "home"),
        "DIFFUSION_KIT_HOME": str(folder / "home"),
    }
    command = [sys.executable, STOPWATCH, "report.json", entrant.seed, *entrant.arguments]
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | alike | entrant.environment,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    os.killpg(process.pid, signal.SIGSTOP)
    return process


def _take_turn(process: subprocess.Popen, seconds: float) -> float | None:
    "Let `process` run for `seconds`. If it has ended, give its CPU time."
    os.killpg(process.pid, signal.SIGCONT)
    time.sleep(seconds)
    os.killpg(process.pid, signal.SIGSTOP)
    has_ended, status, usage = os.wait4(process.pid, os.WNOHANG)
    if not has_ended:
        return None
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_utime + usage.ru_stime


def race(entrants: Mapping[str, Entrant], root: Path) -> dict[str, Result]:
    """Run all `entrants` to their ends, each in a new folder under `root`.

    All are alive at once, and take short turns, so that whatever slows the machine slows all alike.
    """
    results = {}
    with ExitStack() as stack:
        running = {}
        for name, entrant in entrants.items():
            running[name] = stack.enter_context(_start(entrant, root / name))
            stack.callback(running[name].kill)  # if another fails
        while running:
            for name, process in list(running.items()):
                seconds = _take_turn(process, TURN * entrants[name].turns)
                if seconds is None:
                    continue
                del running[name]
                folder = root / name
                if process.returncode:
                    raise RuntimeError(f"{name} failed:\n{(folder / 'output.txt').read_text()}")
                report = json.loads((folder / "report.json").read_text())
                results[name] = Result(folder, seconds, **report)
    return {name: results[name] for name in entrants}
