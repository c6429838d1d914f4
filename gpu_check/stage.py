"""One stage's process.

It records each check as that ends, so that a crash loses none that came before.
"""

import gc
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

Figures = dict[str, Any]


def machine() -> dict[str, Any]:
    cards = [
        torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())
    ]
    packages = ("torch", "diffusers", "transformers", "accelerate", "peft")
    return {
        "cards": [f"{card.name}, {card.total_memory / 1e9:.0f} GB" for card in cards],
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
    } | {name: version(name) for name in packages}


def free_the_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class Stage:
    out: Path  # for pictures
    scratch: Path
    tiny: bool  # whether this is a rehearsal, on the CPU
    data: str | None
    encoder: str
    results: dict[str, Any] = field(
        default_factory=lambda: {"machine": machine(), "checks": {}, "targets": {}}
    )

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.tiny else "cuda")

    def _record(self, section: str, name: str, entry: Figures) -> None:
        self.results[section][name] = entry
        (partial := self.scratch / "results.partial").write_text(json.dumps(self.results), "utf-8")
        partial.replace(self.scratch / "results.json")

    def check(self, name: str, measure: Callable[..., Figures], *args: Any) -> Figures:
        """Record the figures of `measure(self, *args)`.

        If it raises, record that, and return none.
        """
        print(f"\n== {name}")
        self._record("checks", name, {"status": "unfinished"})
        began, figures = time.monotonic(), {}
        try:
            figures = measure(self, *args)
            entry = {"status": "passed"} | figures
        except Exception as error:
            traceback.print_exc()
            entry = {"status": "failed", "error": f"{type(error).__name__}: {error}"[:2000]}
        self._record("checks", name, entry | {"seconds": round(time.monotonic() - began, 1)})
        free_the_card()
        return figures

    def skip(self, name: str, reason: str) -> None:
        self._record("checks", name, {"status": "skipped", "reason": reason})

    def target(self, name: str, value: float, met: bool) -> None:
        """A missed target is reported, and fails nothing: it depends on the card."""
        self._record("targets", name, {"value": value, "met": met})


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    folders = {key: Path(options[key]) for key in ("out", "scratch")}
    import_module(f"gpu_check.{sys.argv[1]}").run(Stage(**options | folders))
