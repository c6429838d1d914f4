"""What both sides of `rivals.ipynb` are told, and how they report.

Their arguments are JOB FOLDER STEPS SIDE.
"""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

JOB, ROOT, STEPS, SIDE = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
DDPM, BATCH_SIZE = "google/ddpm-cifar10-32", 8 if JOB == "ddpm" else 2
_times: list[float] = []


def lap(model: Any) -> None:
    """Note the end of an update.

    After the last, report and leave, so that neither side pays for an export.
    """
    if gpu := torch.cuda.is_available():
        torch.cuda.synchronize()
    _times.append(time.time())
    if len(_times) == STEPS:
        # Linux's own count, since getrusage would include the process that started this one.
        resident = 1024 * int(
            re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        peak = torch.cuda.max_memory_allocated() if gpu else resident
        print(json.dumps({"times": _times, "peak": peak, "trainable": trainable}), flush=True)
        os._exit(0)
