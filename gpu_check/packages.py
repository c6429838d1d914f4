"""Packages for a machine with no network.

`python -m gpu_check.packages FOLDER` downloads their wheels.
"""

import argparse
import configparser
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Requirements that no stage imports.
UNUSED = {"av", "clevercsv", "fastcore", "ipywidgets", "protobuf", "sentencepiece"}
# What a usual GPU image lacks: one with torch, transformers, accelerate, peft, pandas, pyarrow,
# matplotlib and pytest.
CARRIED = [
    "diffusers",
    "datasets",
    "pydantic",
    "bracex",
    "brotli",
    "lazy-loader",
    "platformdirs",
    "beautifulsoup4",
    "ruamel-yaml",
]
THEIR_NEEDS = {
    "annotated-types",
    "dill",
    "importlib-metadata",
    "lazy-importer",
    "multiprocess",
    "pydantic-core",
    "soupsieve",
    "typing-extensions",
    "typing-inspection",
}


def release(text: str) -> tuple[int, ...]:
    """2.11.0+cu130 as (2, 11, 0)."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", text)[0])))


def floors() -> dict[str, str]:
    """The oldest version of each package that the stages can use."""
    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini", "utf-8")
    required = dict(line.split(">=") for line in settings["DEFAULT"]["requirements"].split())
    return {name: floor for name, floor in required.items() if name not in UNUSED} | {"pytest": "8"}


def has(name: str, floor: str = "0") -> bool:
    try:
        return release(version(name)) >= release(floor)
    except PackageNotFoundError:
        return False


def missing() -> list[str]:
    return [f"{name}>={floor}" for name, floor in floors().items() if not has(name, floor)]


def install_missing(wheels: Path, site: Path) -> None:
    """If a requirement is missing, install the `wheels` into the folder `site`.

    The environment is not changed.
    """
    if missing() and (files := sorted(wheels.glob("*.whl"))):
        options = [
            "--quiet",
            "--no-index",
            "--no-deps",
            "--disable-pip-version-check",
            "--root-user-action=ignore",
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "--target", site, *files], check=True
        )


def download(folder: Path, python: str) -> None:
    """Wheels for x86-64 Linux.

    pip chooses versions that agree, and those that a GPU image has are dropped.
    """
    if any(folder.glob("*.whl")):
        sys.exit(
            f"{folder} has wheels already, and two versions of one would clash. Empty it first."
        )
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", *platforms]
    pinned = ["--constraint", str(ROOT / "constraints.txt")]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, *pinned, "--dest", folder, *CARRIED],
        check=True,
    )
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0].replace("_", "-").replace(".", "-").lower() not in {
            *CARRIED,
            *THEIR_NEEDS,
        }:
            wheel.unlink()
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder} has {size / 1e6:.1f} MB of wheels.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=download.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the version on the machine with the GPU")
    download(**vars(parser.parse_args()))
