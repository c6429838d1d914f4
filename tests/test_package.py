"""The public names, the layering, and what a wheel holds."""

import ast
import inspect
import logging
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from functools import cached_property
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import jedi
import pytest
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.core.parts import Part
from diffusion_kit.docs.entries import entry

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "diffusion_kit"
# A module may import from its own layer and from earlier ones. Names on one line stay apart.
LAYERS = [
    ["core"],
    ["data"],
    ["models"],
    ["optim"],
    ["objectives", "addons"],
    ["parallel"],
    ["train"],
    ["evaluate"],
    ["config"],
    ["sizing"],
    ["convert_data", "docs", "estimate", "reference", "testing"],
    ["convert_training"],
    ["checking", "convert", "report", "tiny_pipelines"],
    ["tiny_conditioned"],
    ["cli"],
    ["__main__"],
]
# These look upwards, so they must not run when their module is imported.
UPWARDS = {
    ("core.family", "models.export"),  # model.save
    ("core.family", "models.sampling.sample"),  # model.sample
    ("core.parts", "models.detect"),  # addon.attach, on a bare denoiser
    ("data.chain", "evaluate.show"),  # data.show
    ("data.selection", "evaluate.show"),
    ("core.types", "evaluate.show"),  # a sample's picture in a notebook
    ("core.family", "core.parts"),  # the type of model.addons
    ("core.parts", "train.run"),  # the type that a callback is given
}


def signature(function):
    plain = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty)
        for p in plain.parameters.values()
        if not p.name.startswith("_")
    ]
    return str(plain.replace(parameters=parameters, return_annotation=plain.empty))


def public_api():
    for name in dk.__all__:
        item = getattr(dk, name)
        yield name if item is dk.UserError else name + signature(item)
        members = dict(vars(item)) if inspect.isclass(item) else {}
        if item in (dk.Addon, dk.Objective):
            members = dict(vars(Part)) | members
        for key, member in members.items():
            member = getattr(member, "__func__", member)
            if key[0] != "_" and (
                inspect.isfunction(member) or isinstance(member, property | cached_property)
            ):
                yield f"{name}.{key}{signature(member) if callable(member) else ''}"
    data = dk.source("demo:fashion-mnist")
    for name, item in [
        ("source", data),
        ("chain", dk.chain(data)),
    ]:  # of what these return, only this much is kept
        yield from (
            f"{name}(...).{key}"
            for key in ("classes", "channels", "shapes", "held_out")
            if hasattr(item, key)
        )
        yield f"{name}(...).show{signature(item.show)}"


def test_public_names_and_signatures_are_pinned():
    """Released lines of api.txt may gain arguments with defaults, and change in no other way."""
    assert list(public_api()) == (ROOT / "tests/api.txt").read_text().splitlines()


def test_every_pinned_name_has_an_anchor_in_its_entry():
    """The site's check sees only the pages that are built, and CI builds a sample."""
    pinned = (ROOT / "tests/api.txt").read_text().replace("(...)", "").splitlines()
    names = [line.partition("(")[0] for line in pinned]
    entries = "".join(map(entry, dk.__all__))
    assert [name for name in names if f"{{#dk.{name}}}" not in entries] == []


def imports():
    """Each import within the package: the importer, the imported, and whether it is at the top."""
    files = [file for file in PACKAGE.rglob("*.py") if file.stem not in ("__init__", "_modidx")]
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in files}
    for module, file in modules.items():
        tree = ast.parse(file.read_text("utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + node.module, module.rpartition(".")[0])
                targets = [base, *(f"{base}.{alias.name}" for alias in node.names)]
            else:
                targets = [alias.name for alias in node.names] if type(node) is ast.Import else []
            for target in modules.keys() & targets:
                yield module.partition(".")[2], target.partition(".")[2], node in tree.body


def test_imports_go_down_the_layers_and_never_in_a_circle():
    height = {name: number for number, names in enumerate(LAYERS) for name in names}
    graph, excused = TopologicalSorter(), set()
    for importer, imported, at_the_top in imports():
        if (importer, imported) in UPWARDS and not at_the_top:
            excused.add((importer, imported))
            continue
        upper, lower = (module.partition(".")[0] for module in (importer, imported))
        assert upper == lower or height[upper] > height[lower], f"{importer} imports {imported}"
        graph.add(importer, imported)
    graph.prepare()  # raises, and names the circle
    assert excused == UPWARDS


def test_no_folder_is_too_large_to_take_in():
    sizes = Counter(file.parent.name for file in PACKAGE.rglob("*.py") if file.stem[0] != "_")
    assert {folder: size for folder, size in sizes.items() if size > 18} == {}


def test_importing_and_help_leave_torch_alone():
    program = (
        "import sys, diffusion_kit, diffusion_kit.cli; "
        "assert 'fit' in dir(diffusion_kit); print(*sys.modules)"
    )
    assert (
        "torch" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )


def test_only_the_warning_of_an_optional_cpu_kernel_is_dropped(caplog):
    library = logging.getLogger("bitsandbytes.backends.cpu.ops")
    library.warning("Failed to load CPU gemm_4bit_forward from kernels-community: %s.", "offline")
    library.warning("Anything else")
    assert caplog.messages == ["Anything else"]


@pytest.mark.slow
def test_validation_and_comparison_need_neither_pyav_nor_widgets():
    program = (
        "import sys; sys.modules.update(av=None, ipywidgets=None); "
        "from diffusion_kit import Validate, compare"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_names_complete_in_editors():
    """Editors read the stub, as jedi does."""
    project = jedi.Project(ROOT)
    assert {
        found.name
        for found in jedi.Script("import diffusion_kit as dk\ndk.", project=project).complete()
    } >= {*dk.__all__}


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_the_demo_runs_when_installed_elsewhere(origin, tmp_path):
    def shell(*command, cwd=tmp_path):
        return subprocess.run(
            list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    litter = shutil.ignore_patterns(
        ".*", "runs", "build", "_proc", "_docs", "*.egg-info", "__pycache__"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=litter)
    if origin == "wheel":  # by way of the sdist
        shell(sys.executable, "-m", "build", "-o", tmp_path, source)
        package = next(tmp_path.glob("*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            shell("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    shell(sys.executable, "-m", "venv", tmp_path / "venv")
    shell(tmp_path / "venv/bin/pip", "install", "--quiet", "--no-deps", package)
    shutil.rmtree(source)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )  # the dependencies, and not the checkout

    assert str(site) in shell(
        tmp_path / "venv/bin/python", "-c", "import diffusion_kit; print(diffusion_kit.__file__)"
    )
    short = ["steps=2", "schedule.warmup=0", "validation.seeds=1", "cpu=true"]
    demo = [tmp_path / "venv/bin/diffusion-kit", "demo", *short]
    said = subprocess.run(demo, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert [line for line in said.stderr.splitlines() if line and "/2 [" not in line] == []
    assert len(said.stdout.splitlines()) == 3  # where the samples, the plot and the model are
    assert (tmp_path / "runs/demo/samples/step-000002.png").exists()
    for name in ["py.typed", "__init__.pyi", "data/fashion-mnist.LICENSE", "recipes/speedrun.yaml"]:
        assert (site / "diffusion_kit" / name).exists()


def test_training_on_a_folder_imports_no_tables_or_plots_and_leaves_the_collector_as_it_was(
    tmp_path,
):
    Image.new("L", (8, 8)).save(tmp_path / "black.png")
    program = (
        "import gc, sys, diffusion_kit as dk; "
        "dk.fit(dk.load('sit-nano', channels=1, depth=1), dk.source('.'), steps=1); "
        "assert gc.isenabled() and not gc.get_freeze_count(); "
        "heavy = {'matplotlib', 'datasets', 'pandas', 'pyarrow'} & set(sys.modules); "
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
