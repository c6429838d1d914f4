"""The public names, the layering, and what a wheel holds."""

import ast
import inspect
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

import diffusion_kit as dk

ROOT = Path(__file__).parent.parent
LOWER = {"data", "models", "optim", "objectives", "addons"}
MAY_IMPORT = {
    "core": set(),
    "data": set(),
    "models": set(),
    "optim": set(),
    "objectives": {"models"},
    "addons": {"models", "optim"},
    "train": LOWER,
    "evaluate": LOWER | {"train"},
}


def signature(function):
    plain = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in plain.parameters.values() if not p.name.startswith("_")]
    return str(plain.replace(parameters=parameters, return_annotation=plain.empty))


def public_api():
    for name in dk.__all__:
        item = getattr(dk, name)
        yield name if item is dk.UserError else name + signature(item)
        for key, member in vars(item).items() if inspect.isclass(item) else ():
            if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                yield f"{name}.{key}{signature(member) if callable(member) else ''}"


def test_public_names_and_signatures_are_pinned():
    """Released lines of api.txt may gain arguments with defaults, and change in no other way."""
    assert list(public_api()) == (ROOT / "tests/api.txt").read_text().splitlines()


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_part_imports_only_those_below_it(package):
    for file in (ROOT / "diffusion_kit" / package).glob("*.py"):
        body = [node for node in ast.parse(file.read_text("utf-8")).body if "TYPE_CHECKING:" not in ast.unparse(node)]
        imports = [node for top in body for node in ast.walk(top) if isinstance(node, ast.ImportFrom)]
        paths = [
            resolve_name("." * node.level + node.module, f"diffusion_kit.{package}").split(".") for node in imports
        ]
        assert {path[1] for path in paths if path[0] == "diffusion_kit"} <= MAY_IMPORT[package] | {"core", package}, (
            file
        )


def test_importing_and_help_leave_torch_alone():
    program = "import sys, diffusion_kit, diffusion_kit.cli; assert 'fit' in dir(diffusion_kit); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_holds_the_data(tmp_path):
    litter = shutil.ignore_patterns(".*", "runs", "_proc", "_docs", "*.egg-info")
    shutil.copytree(ROOT, tmp_path / "source", ignore=litter)
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, tmp_path / "source"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
    for name in ["py.typed", "data/fashion-mnist.parquet", "data/fashion-mnist.LICENSE", "recipes/speedrun.yaml"]:
        assert f"diffusion_kit/{name}" in names
    assert "diffusion_kit/train/fit.py" in names
