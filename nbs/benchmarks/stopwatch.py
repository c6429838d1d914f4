"""Run a training script unchanged, and note when each of its updates ends.

python stopwatch.py REPORT SEED script.py ARGUMENTS
python stopwatch.py REPORT SEED module ARGUMENTS
"""

import atexit
import json
import re
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

report, seed, program = sys.argv[1:4]
updates: list[float] = []  # the process's CPU time at the end of each
clock: list[float] = []  # and the time of day
first: list[torch.optim.Optimizer] = []


def lap(optimizer, args, kwargs):
    if not first:
        first.append(optimizer)
    if optimizer is first[0]:  # one optimizer may be made of several
        updates.append(time.process_time())
        clock.append(time.time())


@atexit.register
def write_report():
    # Linux's own count, since getrusage would include the process that started this one.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    weights = [p for each in first for group in each.param_groups for p in group["params"]]
    shapes = sorted(p.shape for p in weights)
    facts = {"updates": updates, "clock": clock, "peak": 1024 * int(kilobytes), "shapes": shapes}
    Path(report).write_text(json.dumps(facts))


register_optimizer_step_post_hook(lap)
torch.manual_seed(int(seed))  # train_unconditional.py has no flag for it
sys.modules["wandb"] = None  # a script would import it merely because it is installed
sys.argv = sys.argv[3:]
if program.endswith(".py"):
    runpy.run_path(program, run_name="__main__")
else:
    runpy.run_module(program, run_name="__main__")
