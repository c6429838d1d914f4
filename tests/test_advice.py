"""A message's advice works when it is followed to the letter, in Python and in the shell."""

import ast
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.config import override, read_sections
from diffusion_kit.core.errors import setting
from diffusion_kit.testing import tiny_sit, tiny_table

PACKAGE = Path(dk.__file__).parent
ADVICE = re.compile(r"(fit|load|source)\(\.\.\., (.*?)\) \(in the shell, (\S+)\)")
TINY = {"depth": 1, "width": 8, "heads": 2}


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()
    for number in range(12):
        Image.new("RGB", (8, 8), (20 * number, 0, 0)).save(f"pictures/{number}.png")
    config = {"model": {"name": "sit-nano", **TINY}, "data": "pictures", "steps": 1, "cpu": True}
    Path("run.yaml").write_text(str(config | {"batch_size": 2, "progress": False}))


def shell(*overrides):
    return CliRunner().invoke(main, ["train", "run.yaml", *overrides])


def python(source=(), load=(), fit=()):
    data = dk.source("pictures", **dict(source))
    model = dk.load("sit-nano", data, **TINY | dict(load))
    return dk.fit(model, data, steps=1, batch_size=2, cpu=True, progress=False, **dict(fit))


def broken_file():
    Path("pictures/broken.png").write_text("no picture")


def two_captions():
    Path("pictures/0.txt").write_text("a fox")
    Path("pictures/0.caption").write_text("a cat")


def splits():
    for number in range(12):
        folder = Path("pictures", "train" if number else "test")
        folder.mkdir(exist_ok=True)
        shutil.move(f"pictures/{number}.png", folder)


def stray_controls():
    for number in range(12):
        shutil.copy(f"pictures/{number}.png", f"pictures/{number}.control.png")


# How to spoil the data, and the settings that are a mistake, for the shell and for Python.
MISTAKES = {
    "a broken file": (broken_file, [], {}),
    "two captions": (two_captions, [], {}),
    "splits": (splits, [], {}),
    "control pictures": (stray_controls, [], {}),
    "one time": (None, ["objective=meanflow"], {"fit": {"objective": "meanflow"}}),
    "no flow": (
        None,
        ["model.prediction=v", "addons=[contrastive]"],
        {"load": {"prediction": "v"}, "fit": {"addons": ["contrastive"]}},
    ),
    "torch's muon": (
        None,
        ["optimizer.name=torch.optim.Muon"],
        {"fit": {"optimizer": {"name": "torch.optim.Muon"}}},
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_following_the_advice_mends_the_mistake(mistake):
    spoil, overrides, arguments = MISTAKES[mistake]
    if spoil:
        spoil()
    with pytest.raises(dk.UserError) as error:
        python(**arguments)
    refused = shell(*overrides)
    assert refused.exit_code == 2 and ADVICE.findall(refused.output)

    cures = [cure for cure in ADVICE.findall(str(error.value)) if "..." not in cure[2]]
    assert cures
    for function, argument, typed in cures:
        mended = arguments.get(function, {}) | eval(f"dict({argument})")
        assert python(**arguments | {function: mended}).step == 1
        result = shell(*overrides, typed, "overwrite=True")
        assert result.exit_code == 0, result.output


def advised_settings():
    """The literal arguments of each call of `setting` in the package."""
    for file in PACKAGE.rglob("*.py"):
        text = file.read_text("utf-8")
        for node in ast.walk(ast.parse(text)) if "setting(" in text else ():
            is_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "setting"
            if is_call and all(isinstance(each, ast.Constant) for each in node.args):
                yield [each.value for each in node.args]


def test_every_advised_setting_is_one_that_a_config_takes():
    advised = [arguments for arguments in advised_settings() if len(arguments) == 2]
    assert len(advised) > 20
    for path, value in advised:
        if value in ("nf4", "adamw8bit"):  # these need a GPU, or a package
            continue
        of_stock_models = ("model.subfolder", "model.expert", "model.task")
        name = "someone/pipeline" if path in of_stock_models else "sit-nano"
        typed = ADVICE.fullmatch(setting(path, value))[3]
        config = override({"model": name, "data": "pictures", "steps": 1}, [typed])
        read_sections(config)
        for key in typed.partition("=")[0].split("."):
            config = config[int(key) if key.isdecimal() else key]
        assert config == value


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("holdout=0.1", "data.0.holdout"),
        ("depth=2", "model.depth"),
        ("learning_rate=0.1", "optimizer.lr=..."),
        ("optimizer.LR=0.1", "'lr'"),
        ("schedule.warmup_steps=1", "'warmup'"),
        ("optimizer.max_grad_norm=1", "clip_norm=..."),
    ],
)
def test_a_key_in_the_wrong_place_or_another_trainers_leads_to_ours(typed, meant):
    assert meant in shell(typed).output


def test_starting_afresh_is_advised_as_it_works():
    options = {"steps": 1, "out": "run", "cpu": True, "progress": False}
    dk.fit(tiny_sit(), tiny_table(4), **options)
    with pytest.raises(dk.UserError, match="overwrite=True without `resume`"):
        dk.fit(tiny_sit(), tiny_table(4), seed=1, resume=True, **options)
    assert dk.fit(tiny_sit(), tiny_table(4), seed=1, overwrite=True, **options).step == 1


def test_warnings_name_their_files(caplog):
    held = {Path(sample.key).name for sample in dk.source("pictures", holdout=0.5).held_out}
    for name in {f"{number}.png" for number in range(12)} - held:
        shutil.copy(f"pictures/{name}", f"pictures/copy of {name}")
    data = dk.source("pictures", holdout=0.5)
    pairs = re.findall(r"pictures/([\w ]+\.png) = \S*pictures/([\w ]+\.png)", caplog.text)
    assert pairs and all(copy == f"copy of {name}" for copy, name in pairs)

    shutil.copytree("pictures", "more")
    dk.chain(data, "more")
    assert re.search(r"another source holds out: \S*more/\d+\.png", caplog.text)

    broken_file()
    dk.source("pictures", skip_broken=True)
    assert re.search(r"as asked: \S*pictures/broken\.png\.$", caplog.text, re.MULTILINE)
