"""Run the stages, each in a process of its own and against a clock, and write the report.

This file imports only the standard library, so that it can say what a new machine lacks.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .packages import ROOT, install_missing, missing

# Each stage's module, and its share of the time.
STAGES = {
    "a": ("soundness", 5),
    "b": ("throughput", 7),
    "c": ("large_models", 4),
    "d": ("quality", 4),
    "e": ("one_card", 7),
}
LONGEST_SHARE = 0.29  # of the whole time, for any one stage: under 8 of 27 minutes
SPARE_SHARE = 0.01  # for stopping a stage and writing the report
MARK = "diffusion_kit gpu-check"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m gpu_check", description="Prove the toolkit on a GPU."
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="the folder for the report and its pictures"
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--data", type=Path, help="colour pictures in classes, for stage d")
    parser.add_argument(
        "--encoder", default="facebook/dinov2-small", help="a folder, or a Hub id that is cached"
    )
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / "wheels", help="for packages that the machine lacks"
    )
    parser.add_argument("--minutes", type=float, default=27, help="for all stages together")
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size, on the CPU")
    return parser.parse_args()


def seconds_for(shares: list[float], seconds_left: float, minutes: float) -> float:
    """The time limit of the first of the stages that are left.

    It may use what others spared, and no later one's.
    """
    return min(seconds_left * shares[0] / sum(shares), 60 * minutes * LONGEST_SHARE)


def open_report(out: Path, rehearsal: bool) -> dict[str, Any]:
    """The report that earlier stages left in `out`, or a new one."""
    path = out / "report.json"
    report: dict[str, Any] = {"report": MARK, "rehearsal": rehearsal, "stages": {}}
    if not (out.exists() and any(out.iterdir())):
        return report
    with suppress(OSError, ValueError, KeyError, TypeError):
        earlier = json.loads(path.read_text("utf-8"))
        if (earlier["report"], earlier["rehearsal"]) == (MARK, rehearsal):
            return earlier
    sys.exit(
        f"{out} holds other files. Name a new folder, as in: make gpu-check OUT=runs/gpu-check-2"
    )


def run_until(command: list[str], seconds: float, log: Path) -> int | None:
    """The exit code of `command`, or None if time ran out. None of its processes is left."""
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stage(stage: str, options: dict[str, Any], seconds: float, scratch: Path) -> dict[str, Any]:
    """What the stage recorded, even if it crashed or was stopped part way."""
    began, name = time.monotonic(), STAGES[stage][0]
    (folder := scratch / name).mkdir()
    command = [
        sys.executable,
        "-u",
        "-m",
        "gpu_check.stage",
        name,
        json.dumps(options | {"scratch": str(folder)}),
    ]
    code = run_until(command, seconds, Path(options["out"], "log.txt"))

    results = folder / "results.json"
    result = json.loads(results.read_text("utf-8")) if results.exists() else {"checks": {}}
    statuses = {check["status"] for check in result["checks"].values()}
    if code is None:
        result |= {
            "status": "failed",
            "error": f"Stopped after {seconds:.0f} s. For more time, raise MINUTES.",
        }
    elif code:
        result |= {"status": "failed", "error": f"The process ended with code {code}. See log.txt."}
    elif "failed" in statuses:
        result["status"] = "failed"
    else:
        result["status"] = "passed" if "passed" in statuses else "skipped"
    return {"name": name, "seconds": round(time.monotonic() - began, 1)} | result


def summary(stage: str, result: dict[str, Any]) -> str:
    outcome = f"{result['status']} in {result['seconds']:.0f} s"
    lines = [f"{stage}. {result['name']}: {outcome}. {result.get('error', '')}"]
    for name, check in result["checks"].items():
        facts = [
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in check.items()
            if key not in ("status", "seconds")
        ]
        lines.append(f"   {name}: {check['status']}; {', '.join(facts)}")
    for name, target in result.get("targets", {}).items():
        lines.append(
            f"   target, {name}: {target['value']:.3g}, {'met' if target['met'] else 'MISSED'}"
        )
    return "\n".join(lines)


def has_gpu() -> bool:
    program = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", program]).returncode == 0


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes * (1 - SPARE_SHARE)
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # so that the stage in hand is ended too
    if not find_spec("torch"):
        sys.exit(
            f"Found no GPU, because {sys.executable} has no torch. "
            "Install it, or name another with PYTHON=."
        )
    if not (arguments.rehearse or has_gpu()):
        sys.exit(
            "There is no GPU that torch can use here. "
            "To rehearse on the CPU: make gpu-check REHEARSE=1"
        )
    if arguments.data and not arguments.data.expanduser().exists():
        sys.exit(f"There is no data at {arguments.data}. Check DATA, or leave it out.")
    out = arguments.out.expanduser().absolute()
    report = open_report(out, arguments.rehearse)
    encoder = Path(arguments.encoder).expanduser()
    options = {
        "out": str(out),
        "data": arguments.data and str(arguments.data.expanduser().absolute()),
        "encoder": str(encoder.absolute()) if encoder.exists() else arguments.encoder,
        "tiny": arguments.rehearse,
    }

    with TemporaryDirectory(prefix="gpu-check-") as temporary:
        scratch = Path(temporary)
        install_missing(arguments.wheels, site := scratch / "site")
        sys.path.insert(0, str(site))
        if lacking := missing():
            sys.exit(
                f"{sys.executable} lacks {', '.join(lacking)}. Run `pip install . pytest`. "
                "For a machine with no network, run `make gpu-wheels` on another, "
                "and bring the folder `wheels`."
            )
        paths = [str(site), str(ROOT), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.environ["DIFFUSION_KIT_HOME"] = str(scratch / "home")
        os.environ["HF_DATASETS_CACHE"] = str(scratch / "datasets")
        if arguments.rehearse:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

        def save() -> None:
            out.mkdir(parents=True, exist_ok=True)
            (out / "report.json").write_text(json.dumps(report, indent=1) + "\n", "utf-8")

        save()
        chosen = sorted(set(arguments.stages))
        shares = [
            0.5 if stage == "d" and not arguments.data else STAGES[stage][1] for stage in chosen
        ]
        for place, stage in enumerate(chosen):
            seconds = seconds_for(
                shares[place:], max(0, deadline - time.monotonic()), arguments.minutes
            )
            report["stages"][stage] = run_stage(stage, options, seconds, scratch)
            save()
            print(summary(stage, report["stages"][stage]), flush=True)

    print(f"The report is {out / 'report.json'}")
    if arguments.rehearse:
        print("This was a rehearsal, whose figures say nothing about a GPU.")
    sys.exit(any(report["stages"][stage]["status"] == "failed" for stage in chosen))


if __name__ == "__main__":
    main()
