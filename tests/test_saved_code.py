"""A user's own code is saved with the run: from a cell, a script or a module."""

import importlib
import linecache
import os
import pkgutil
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import ModuleType

import nbformat
import pytest
import torch
from click.testing import CliRunner
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from PIL import Image
from safetensors.torch import load_file

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.config import fit_config, read_config
from diffusion_kit.core.user_code.marks import Code
from diffusion_kit.core.user_code.opening import dotted_path, open_files
from diffusion_kit.core.user_code.saving import save_code

HELPER = """
from dataclasses import replace

import torch

POWER = 2
UNUSED = "left out"

def size(x):
    return x.abs().pow(POWER).mean()

def flip(sample):
    return replace(sample, pixels=torch.flip(sample.pixels, [-1]))
"""
TRICKS = """
import torch
from torch.optim.lr_scheduler import LRScheduler

import diffusion_kit as dk
import helper

GAIN = 1.5

class Gained(dk.Prediction):
    def velocity(self, network, x, t):
        return GAIN * network(x, t)

class Mine(dk.Addon):
    needed_to_sample = True

    def __init__(self, weight, dims=(1, 2)):
        super().__init__()
        self.weight = weight / 2  # not as it came
        self.dims = dims

    def setup(self, model):
        self.bias = torch.nn.Parameter(torch.ones(()))

    def hooks(self, model):
        yield model.blocks[0].register_forward_hook(lambda block, args, out: out + self.bias)

    def losses(self, model, step):
        return {"mine": self.weight * helper.size(step.prediction.mean(self.dims))}

class Halved(dk.Denoise):
    def losses(self, model, step):
        return {name: term / 2 for name, term in super().losses(model, step).items()}

class Loud(dk.Trainer):
    def backward(self, phase, loss):
        super().backward(phase, 3 * loss)

class Shrink(dk.Callback):
    def __init__(self, by):
        self.factor = 1 - by

    def before_update(self, run):
        next(run.model.denoiser.parameters()).grad *= self.factor

class Falling(LRScheduler):
    def get_lr(self):
        return [rate / (1 + self.last_epoch) for rate in self.base_lrs]

def leap(velocity, noise, times):
    return noise - velocity(noise, times[0])
"""
TRAINING = """
def train(rate, **options):
    data = dk.source("pictures", transform=helper.flip)
    model = dk.load("sit-nano", data, depth=1, width=16, heads=2, prediction=Gained())
    return dk.fit(
        model, data, steps=4, batch_size=2, cpu=True, progress=False,
        objective=Halved(), addons=[Mine(0.5, (1, 3))], trainer=Loud, callbacks=[Shrink(0.5)],
        optimizer=lambda groups: torch.optim.SGD(groups, lr=rate), schedule="__main__.Falling",
        validation={"prompts": [{"label": 1, "sampler": leap}], "every": 4},
        checkpoint={"every": 2}, **options,
    )

print("training", file=open("trainings", "a"), flush=True)
torch.save(train(0.1, out="run").model.sample({"label": 1}, output="tensor")[0], "sample.pt")
"""


def same_weights(one, other):
    files = [sorted(Path(run, "final").rglob("*.safetensors")) for run in (one, other)]
    assert files[0]
    for ours, theirs in zip(*files, strict=True):
        torch.testing.assert_close(load_file(ours), load_file(theirs), rtol=0, atol=0)


def elsewhere(folder):
    """On another machine: refused without trust, and with it, the same run and the same model."""
    os.chdir(folder)
    os.environ["DIFFUSION_KIT_HOME"] = "another home"
    refusal = CliRunner().invoke(main, ["train", "moved/config.yaml", "out=again"])
    assert refusal.exit_code == 2 and "--trust-code" in refusal.output
    for name in ("moved", "moved/checkpoints/step-000002"):
        with pytest.raises(dk.UserError, match="trust_code=True"):
            dk.load(name)
    assert not [name for name in sys.modules if name.startswith("saved_code")]

    sample = dk.load("moved", trust_code=True).sample({"label": 1}, output="tensor")[0]
    assert torch.equal(sample, torch.load("sample.pt"))
    result = CliRunner().invoke(main, ["train", "moved/config.yaml", "out=again", "--trust-code"])
    assert result.exit_code == 0, result.output
    same_weights("again", "moved")
    grids = [Path(run, "samples/step-000004.png").read_bytes() for run in ("again", "moved")]
    assert grids[0] == grids[1]


def at_home(folder):
    """On this machine no trust is asked for, and the run resumes where it now lies."""
    os.chdir(folder)
    os.environ["DIFFUSION_KIT_HOME"] = "home"
    shutil.copytree("moved", "stopped")
    sample = dk.load("stopped").sample({"label": 1}, output="tensor")[0]
    assert torch.equal(sample, torch.load("sample.pt"))
    sample = dk.load("stopped/checkpoints/step-000004").sample({"label": 1}, output="tensor")[0]
    assert torch.equal(sample, torch.load("sample.pt"))
    for name in ("final", "checkpoints/step-000004"):
        shutil.rmtree(Path("stopped", name))
    assert dk.load("stopped").addons[0].weight == 0.25  # by its settings, as it has no export
    result = CliRunner().invoke(main, ["train", "stopped/config.yaml"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    same_weights("stopped", "moved")
    assert not Path("run").exists()
    for name in ("main.py", "helper.py"):
        assert (
            Path("stopped/saved_code", name).read_text()
            == Path("moved/saved_code", name).read_text()
        )


def prepare(folder):
    (folder / "helper.py").write_text(HELPER)
    (folder / "script.py").write_text(TRICKS + TRAINING)
    for number in range(4):
        file = folder / "pictures" / "ab"[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 50).save(file)


def in_a_shell(folder):
    os.chdir(folder)
    os.environ.update(DIFFUSION_KIT_HOME="home", IPYTHONDIR=str(folder))
    sys.path.insert(0, "")
    for cell in (TRICKS, TRAINING):
        InteractiveShell.instance().run_cell(cell).raise_error()


@pytest.mark.slow
@pytest.mark.parametrize(
    "origin",
    ["shell", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("kernel", "script"))],
)
def test_a_run_repeats_resumes_and_reopens_without_its_author(
    origin, tmp_path, monkeypatch, processes
):
    def in_a_new_process(function):
        process = processes.Process(target=function, args=[tmp_path])
        process.start()
        process.join()
        assert process.exitcode == 0

    monkeypatch.setenv("DIFFUSION_KIT_HOME", str(tmp_path / "home"))
    prepare(tmp_path)
    if origin == "shell":
        in_a_new_process(in_a_shell)
    elif origin == "script":
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    else:
        cells = [nbformat.v4.new_code_cell(text) for text in (TRICKS, TRAINING)]
        notebook = nbformat.v4.new_notebook(cells=cells)
        NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=tmp_path)
    for name in ("helper.py", "script.py"):
        (tmp_path / name).unlink()
    (tmp_path / "run").rename(tmp_path / "moved")

    in_a_new_process(elsewhere)
    in_a_new_process(at_home)
    assert (tmp_path / "trainings").read_text() == "training\n"
    assert "UNUSED" not in (tmp_path / "moved/saved_code/helper.py").read_text()
    assert "Shrink" not in (tmp_path / "moved/final/saved_code/main.py").read_text()


_cells = count()


@pytest.fixture
def run_cells(monkeypatch):
    """Runs texts as IPython runs cells, in a fresh `__main__`, and gives its globals."""
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    scope = vars(sys.modules["__main__"])
    scope.update(torch=torch, dk=dk)

    def run(*texts):
        for text in texts:
            name = f"<cell {next(_cells)}>"
            entry = (len(text), None, text.splitlines(keepends=True), name)
            monkeypatch.setitem(linecache.cache, name, entry)
            exec(compile(text, name, "exec"), scope)
        return scope

    return run


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A package of the user's. Call this to take it away."""
    for name, text in {
        "kit/__init__.py": "from .a import twice\n",
        "kit/a.py": "from . import b\nSTATE = {'k': 2}\n"
        "def twice(x): return STATE['k'] * b.same(x)",
        "kit/b.py": "def same(x): return x",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()

    def remove():
        shutil.rmtree(tmp_path / "kit", ignore_errors=True)
        for name in ("kit", "kit.a", "kit.b"):
            sys.modules.pop(name, None)

    yield remove
    remove()


# Each defines `f`. A bar starts a new cell.
SAVEABLE = [
    "K = 1\ndef f(x, k=K): return x * k + K",
    "def make(k):\n  def f(x): return k if x < 1 else k * f(x - 1)\n  return f\nf = make(2)",
    "def by(k): return lambda x: k * x\na, b = by(2), by(3)|def f(x): return a(x), b(x)",
    "class A:\n  def __call__(self, x): return x\nf = A()|class A: ...",
    "class A:\n  def b(self): return B()\nclass B(A):\n  k = 2|def f(x): return A().b().k",
    "import functools\ndef plus(k):\n  def deco(g):\n    @functools.wraps(g)\n"
    "    def inner(x): return g(x) + k\n    return inner\n  return deco\n"
    "@plus(2)\n@functools.cache\ndef f(x): return x",
    "@torch.no_grad()\ndef f(x: torch.Tensor) -> 'Gone': return torch.is_grad_enabled()",
    "from functools import partial\nf = partial(lambda a, x: a['k'] * x, {'k': 2})",
    "import dataclasses as d, enum, typing\nclass M(enum.Enum):\n  A = enum.auto()\n"
    "class P(typing.NamedTuple):\n  a: int = 1\n@d.dataclass\nclass C:\n  w: float = 1\n"
    "  n: list = d.field(default_factory=list)|c = C(2)\ndef f(x): return c.w + P().a + M.A.value",
    "import argparse\nargs = argparse.Namespace(w=3)\ndef f(x): return args.w * x",
    "import torch.nn.functional as F\nfrom torch.nn.functional import gelu\nT = torch.rand(3)\n"
    "loss = torch.nn.HuberLoss(delta=0.1)\ndef f(x): return float(loss(gelu(T), F.relu(-T)))",
    "import numpy as np\nA, s = np.random.rand(2), np.float32(0.1)\nf = lambda x: float(A[0] * s)",
    "LOG = [object()]\ndef f(x): LOG.append(x)",
    "N = 0\ndef f(x):\n  global N\n  N += 1\n  return N",
    "def make(s): return lambda: s.update(k=7), lambda: s['k']\na, b = make({'k': 1})\n"
    "def f(x): return a(), b()",
    "S = [1]\nC = {'s': S}\ndef f(x):\n  C['s'][0] = x\n  return S[0]",
    "import kit\ndef f(x): return kit.twice(x)",
    "from kit.a import STATE, twice as t\ndef f(x):\n  STATE['k'] = 5\n  return t(x)",
    "import xml.dom.minidom\ndef f(x): return xml.dom.minidom.__name__",
    "from __future__ import annotations\nclass f:\n  def __new__(cls, x: Unknown) -> f: return x",
]


@pytest.mark.parametrize("text", SAVEABLE)
def test_the_copy_does_what_the_original_does(run_cells, text, modules):
    f = run_cells(*text.split("|"))["f"]
    saved = save_code(Code.of(f, "f"))
    assert not saved.faults
    expected = f(3)
    modules()
    copy = pkgutil.resolve_name(dotted_path(open_files(saved.files), saved.settings))
    assert save_code(Code.of(copy, "f")).settings == saved.settings
    assert copy is not f and copy(3) == expected


@pytest.mark.parametrize(
    "text, reason",
    [
        ("f = (lambda t: lambda x: x * t)(torch.zeros(5000))", "t, which is a tensor of 5,000"),
        ("p = torch.nn.Parameter(torch.ones(1))\nf = lambda x: p", "a tensor that trains"),
        ("net = torch.nn.Linear(1, 1)\nf = lambda x: net(x)", "net, which is a live Linear"),
        ("g = torch.Generator()\nf = lambda x: g", "g, which is a live Generator"),
        ("def m(n):\n def f():\n  nonlocal n\n  n += 1\n return f\nf = m(0)", "captured n"),
        ("f = torch.no_grad()(lambda x: x)", "wrapped by a call"),
        ("f = lambda x: globals()['k']", "no telling"),
        ("f = eval('lambda x: x')", "no source"),
        ("K = 1\ndef f(x, k=K): return k\nK = 2", "not what its text gives now"),
        ("class f:\n k = 1\nf.k = 2", "not what its text gives now"),
        ("class f:\n k = torch.rand(2)", "not what its text gives now"),
        ("LOG = [1]\ndef g(): LOG.append(1)\nf = lambda: (g(), LOG[0])", "not what its text"),
        ("def m(k):\n def f():\n  return k, '''a\nb'''\n return f\nf = m(1)", "not what its text"),
        ("def g(): ...\nold = g\ndef g(): return 1\nf = lambda: (old, g)", "two versions of g"),
        ("def f():\n from kit import twice", "imports kit in a function"),
        ("A = {'s': []}\nB = [A['s']]\nf = lambda: (A, B)", "shares a list"),
        ("TOKEN = 'MADEUPTOKEN'\nf = lambda: TOKEN", "TOKEN, which looks like a secret"),
        ("C = {'api_key': 'MADEUP'}\nf = lambda: C", "api_key, which looks like a secret"),
        ("def f(): return dict(password='MADEUP')", "looks like a secret"),
        (f"def f(): return {str(Path.home() / 'a')!r}", "home folder"),
    ],
)
def test_what_cannot_be_saved_is_named(run_cells, modules, text, reason):
    saved = save_code([Code.of(run_cells(text)["f"], "f")])
    assert set(saved.settings[0]) == {"live"} and not saved.files
    assert reason in saved.faults[0]


def fit(out, prediction=None, model=None, **options):
    pictures = out.with_name("pictures")
    if not pictures.exists():
        prepare(out.parent)
    model = model or dk.load("sit-nano", pictures, depth=1, width=16, heads=2)
    options = dict(steps=2, batch_size=2, cpu=True, progress=False) | options
    return dk.fit(dk.load(model, prediction=prediction), pictures, out=out, **options)


def test_a_config_that_lacks_code_says_so_at_the_start_and_will_not_run(
    run_cells, tmp_path, caplog
):
    scope = run_cells(
        "TABLE = torch.ones(5000)\nclass Mine(dk.Addon):\n"
        "  def losses(self, model, step): return {'mine': step.prediction.mean() * TABLE[0]}"
    )
    fit(tmp_path / "run", addons=[scope["Mine"]()])
    assert "Mine uses TABLE, which is a tensor of 5,000 values" in caplog.text
    with pytest.raises(dk.UserError, match=r"addons\.0\.name"):
        fit_config(read_config(tmp_path / "run/config.yaml"))


def test_no_secret_and_no_home_folder_is_saved(run_cells, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "jane.doe"))
    monkeypatch.setenv("CHAT_TOKEN", "MADEUPTOKEN1")
    scope = run_cells(
        f"""
import os
from pathlib import Path
CHAT, NOTES, API_KEY = os.environ["CHAT_TOKEN"], Path.home() / "notes", "MADEUPKEY"

class Saved(dk.Prediction):
    "See {Path.home()}/paper.pdf."
    def velocity(self, network, x, t):
        assert CHAT and NOTES  # password = "MADEUPWORD"
        return network(x, t)

class Unsaved(dk.Callback):
    def after_fit(self, run):
        assert API_KEY

class Given(dk.Callback):
    def __init__(self, token):
        self.token = token

class Scored(dk.Addon):
    def __init__(self, login, token):
        super().__init__()
        self.login, self.token = login, token

    def losses(self, model, step):
        return dict(score=step.prediction.mean())

T = "MADEUPTOKEN3"
scored = Scored(API_KEY, T)
"""
    )
    out = tmp_path / "run"
    callbacks = [scope["Unsaved"](), scope["Given"]("MADEUPTOKEN2")]
    fit(out, scope["Saved"](), callbacks=callbacks, addons=[scope["scored"]])
    for file in filter(Path.is_file, out.rglob("*")):
        assert b"MADEUP" not in file.read_bytes() and b"jane.doe" not in file.read_bytes(), file
    assert type(dk.load(out).prediction) is not scope["Saved"]


def test_two_runs_with_a_class_of_the_same_name_open_side_by_side(run_cells, tmp_path):
    scope = run_cells(
        "class Mine(dk.Prediction):\n"
        "  def velocity(self, network, x, t): return network(x, t) + OFFSET * x"
    )
    samples = []
    for offset in (0.1, 0.2):
        scope["OFFSET"] = offset
        samples += fit(tmp_path / str(offset), scope["Mine"]()).model.sample({"label": 1})
    models = [dk.load(tmp_path / str(offset)) for offset in (0.1, 0.2)]
    assert [model.sample({"label": 1})[0] for model in models] == samples
    assert samples[0] != samples[1]


NETWORK = """
class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return x + self.layer(x).tanh()

class Net(torch.nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.depth = depth
        self.blocks = torch.nn.ModuleList(Block(8) for _ in range(depth))

    def forward(self, x, t, condition):
        for block in self.blocks:
            x = block(x)
        return x

class Scaled(dk.Family):
    def __init__(self, denoiser, gain):
        super().__init__(denoiser)
        self.gain = gain

    def predict(self, x, t, condition):
        return self.gain * self.denoiser(x, t, condition)

class Decay(dk.Addon):
    def losses(self, model, step):
        ours = [block for block in model.blocks if isinstance(block, Block)]
        return {"decay": ours[0].layer.weight.square().sum()}

class Gained(dk.Prediction):
    def velocity(self, network, x, t):
        return 2 * network(x, t)
"""


@pytest.mark.parametrize(
    "model, options",
    [
        ("Scaled(Net(2), 0.5)", {"gradient_checkpointing": True, "ema": 0.5}),
        pytest.param("dk.load(Net(2), train_only=['blocks.0'])", {}, marks=pytest.mark.sweep),
        pytest.param("dk.load(Net(), lora={'rank': 2})", {}, marks=pytest.mark.sweep),
        pytest.param("Net()", {"devices": 2}, marks=[pytest.mark.slow, pytest.mark.sweep]),
    ],
)
def test_a_network_and_a_family_repeat_and_reopen(run_cells, tmp_path, caplog, model, options):
    scope = run_cells(NETWORK, f"model = {model}")
    first = tmp_path / "first"
    run = fit(first, scope["Gained"](), scope["model"], addons=[scope["Decay"]()], **options)
    assert "cannot hold" not in caplog.text
    with run.averaged():
        expected = run.model.sample({"label": 1})
    scope.clear()
    moved = first.rename(tmp_path / "moved")

    for name in (moved, moved / "checkpoints/step-000002"):
        assert dk.load(name).sample({"label": 1}) == expected
    fit_config(read_config(moved / "config.yaml", [f"out={tmp_path / 'again'}"]))
    same_weights(moved, tmp_path / "again")
    assert fit_config(read_config(moved / "config.yaml", ["steps=3"])).step == 3  # as the same run


def test_a_network_that_its_constructor_does_not_give_needs_into(run_cells, tmp_path, caplog):
    scope = run_cells(NETWORK, "net = Net()\nnet.phases = torch.rand(4)  # in no state_dict")
    fit(tmp_path / "run", model=scope["net"])
    assert "Net is not what its constructor builds" in caplog.text
    with pytest.raises(dk.UserError, match="into="):
        dk.load(tmp_path / "run")


def test_a_stopped_run_opens_only_with_code_that_is_trusted(run_cells, tmp_path):
    scope = run_cells(
        NETWORK, "class Stop(dk.Callback):\n  def after_step(self, run): assert run.step < 2"
    )
    out = tmp_path / "run"
    with pytest.raises(AssertionError):
        fit(out, scope["Gained"](), callbacks=[scope["Stop"]()], checkpoint={"every": 1})
    checkpoint = out / "checkpoints/step-000001"
    assert type(dk.load(checkpoint).prediction).__name__ == "Gained"

    with open(out / "template/saved_code/main.py", "a") as file:
        file.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(dk.UserError, match="trust_code=True"):
        dk.load(checkpoint)
    assert not (tmp_path / "ran").exists()
    dk.load(checkpoint, trust_code=True)
    assert (tmp_path / "ran").exists()


def test_a_callback_that_other_code_reads_is_not_saved_twice(run_cells, tmp_path, caplog):
    scope = run_cells(
        "class Clock(dk.Callback):\n  now = 0\n"
        "  def after_step(self, run): self.now = run.step\n"
        "clock = Clock()\nclass Timed(dk.Addon):\n"
        "  def losses(self, model, step): return {'timed': clock.now * step.prediction.mean()}"
    )
    fit(tmp_path / "run", addons=[scope["Timed"]()], callbacks=[scope["clock"]])
    assert "shares the run's Clock" in caplog.text
