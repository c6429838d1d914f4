"""Every notebook runs, and the package is their export."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from nbdev.test import test_nb as run_notebook

from diffusion_kit.reference import reference_page

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(
    path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts
)
BY_HAND = {"__init__.py", "__main__.py"}


def _run(path, log):
    os.environ["QUICK"] = "1"  # tutorials run at reduced length
    with log.open("w") as sys.__stderr__:  # where nbdev reports the failing cell
        passed, _ = run_notebook(path)
    sys.exit(0 if passed else 1)


def _case(path):
    section = path.relative_to(ROOT / "nbs").parts[0]
    marks = {"api": [], "benchmarks": [pytest.mark.sweep]}.get(section, [pytest.mark.slow])
    if path.stem == "quantize" and not find_spec("torchao"):
        marks.append(pytest.mark.skip("needs torchao; `make test-all` runs it"))
    return pytest.param(path, id=path.relative_to(ROOT / "nbs").as_posix(), marks=marks)


@pytest.mark.parametrize("path", [_case(path) for path in NOTEBOOKS])
def test_notebook(path, processes, tmp_path):
    process = processes.Process(target=_run, args=(path, tmp_path / "log"))
    process.start()
    process.join()
    if process.exitcode:
        pytest.fail((tmp_path / "log").read_text(), pytrace=False)


def test_stored_outputs_hold_no_local_paths():
    in_our_code = r"{\"site-packages\", \"dist-packages\"}"  # by which libraries are recognised
    texts = {path: path.read_text("utf-8").replace(in_our_code, "") for path in NOTEBOOKS}
    assert [path.name for path, text in texts.items() if "site-packages" in text] == []


def test_the_config_reference_is_current():
    assert (ROOT / "nbs/reference.qmd").read_text("utf-8") == reference_page() + "\n", (
        "Run `make export`."
    )


def _modules(root):
    files = (root / "diffusion_kit").rglob("*.py")
    return {
        path.relative_to(root).as_posix(): path.read_text("utf-8")
        for path in files
        if path.name not in BY_HAND
    }


def test_package_is_the_export_of_the_notebooks(tmp_path):
    """Exports into an empty package, so that a module whose notebook is gone shows up too."""
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "diffusion_kit").mkdir()
    shutil.copy(ROOT / "diffusion_kit/__init__.py", tmp_path / "diffusion_kit")
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert _modules(tmp_path) == _modules(ROOT), (
        "Run `make export`, and delete modules that have no notebook."
    )
