"""`fit` and its errors in a real Jupyter kernel."""

import re

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

SETUP = """
import torch, diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_table

class Shrink(dk.Addon):
    def losses(self, model, step):
        return {"shrink": step.prediction.square().mean()}

options = dict(steps=4, batch_size=2, optimizer={"name": "sgd", "lr": 0.1}, \
addons=[Shrink()], cpu=True)
options["validation"] = {"every": 2}
"""
CHECK = """
start, ours = tiny_sit().denoiser.state_dict(), model.denoiser.state_dict()
for name, weight in one.model.denoiser.state_dict().items():
    assert (ours[name] - weight).norm() < 1e-3 * (weight - start[name]).norm(), name
two.plot()
"""
INTERRUPTED = """
import os, signal

class Button(dk.Callback):
    def after_step(self, run):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGINT)  # what Jupyter's stop button sends

class Clips(torch.nn.Conv3d):
    def forward(self, x, t, condition):
        return super().forward(x)

model, clips = Clips(3, 3, 1), [{"video": torch.rand(3, 5, 8, 8) * 2 - 1}]
options = dict(steps=4, validation={"prompts": "<b>fox</b>"}, \
out="run", resume=True, progress=False)
assert [dk.fit(model, clips, callbacks=[Button()], **options).step for _ in range(2)] == [2, 4]
"""


@pytest.mark.slow
def test_one_process_then_two_then_an_interrupt(tmp_path):
    sources = [
        SETUP,
        "one = dk.fit(tiny_sit(), tiny_table(5), accumulate=2, **options)",
        "model = tiny_sit(); two = dk.fit(model, tiny_table(5), devices=2, **options)",
        CHECK,
        INTERRUPTED,
    ]
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(source) for source in sources]
    )
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute(cwd=tmp_path)

    def shown(cell, kind):
        return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]

    for cell in notebook.cells[1:3]:
        assert len(shown(cell, "application/vnd.jupyter.widget-view+json")) == 1
        assert (
            len(shown(cell, "image/png")) == 2
        )  # the latest grid, in place of the first, and prompts by steps
    assert len(shown(notebook.cells[3], "image/png")) == 1
    (player,) = shown(notebook.cells[4], "text/html")
    assert '<video src="data:video/mp4' in player and "&lt;b&gt;fox" in player
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"][
        "state"
    ].values()
    assert [w["state"]["value"] for w in widgets if w["model_name"] == "FloatProgressModel"] == [
        4,
        4,
    ]


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Runs code in one kernel, types `answers` at its prompts, and gives the text that shows."""
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "mine.py").write_text(MINE)
    manager, client = start_new_kernel(cwd=folder)

    def run(code, *answers):
        shown, to_type = [], iter(answers)

        def note(message):
            content = message["content"]
            shown.append(content.get("text") or "\n".join(content.get("traceback", [])))

        client.execute_interactive(
            code,
            timeout=300,
            allow_stdin=True,
            output_hook=note,
            stdin_hook=lambda _: client.input(next(to_type)),
        )
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(shown))

    run(SETUP + "import mine; model, data = tiny_sit(), tiny_table(4)")
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


MINE = """
import diffusion_kit as dk

class Deep(dk.Addon):
    def hooks(self, model):
        yield dk.after_block(model, 99, abs)

class Buggy(dk.Addon):
    def losses(self, model, step):
        return {"oops": 1 / 0}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer={'weight_decy': 0.01}", "Did you mean 'weight_decay'?"),
        ("optimizer={'rules': [('blokcs.0', 0.1)]}", "'blokcs.0' matches"),
        ("optimizer={'learning_rate': 0.1}", "Did you mean 'lr'?"),
        ("optimizer={'LR': 0.1}", "Did you mean 'lr'?"),
        ("LR=0.1", "fit(..., optimizer={'lr': ...})"),
    ],
)
def test_a_mistake_shows_its_message_and_then_the_users_line(run_cell, arguments, message):
    call = f"dk.fit(model, data, steps=1, progress=False, {arguments})"
    first, *_, place, code = lines = run_cell(f"before = 1\n{call}\nafter = 1").splitlines()
    assert first.startswith("UserError: ") and message in first
    assert re.fullmatch(r"Cell In\[\d+\], line 2", place) and code == f"    {call}"
    assert len(lines) == 4


@pytest.mark.slow
def test_a_mistake_inside_the_users_module_shows_that_line_too(run_cell):
    shown = run_cell("dk.fit(\n    model, data, steps=1, progress=False, addons=[mine.Deep()]\n)")
    assert "no block 99" in shown.splitlines()[0] and "addons=[mine.Deep()]" in shown
    assert shown.endswith("mine.py, line 6, in hooks\n    yield dk.after_block(model, 99, abs)")
    assert "diffusion_kit/" not in shown and "contextlib" not in shown


@pytest.mark.slow
def test_the_debugger_and_verbose_mode_have_every_frame(run_cell):
    run_cell("dk.fit(model, data, steps=1, optimizer={'weight_decy': 0.01})")
    shown = run_cell("%debug", "p list(extras)", "where", "quit")
    assert "['weight_decy']" in shown and "settings_of" in shown and "dk.fit(model" in shown
    assert "settings_of" in run_cell("%tb Verbose")
    assert "settings_of" not in run_cell("%tb")


@pytest.mark.slow
def test_a_bug_keeps_its_traceback(run_cell):
    shown = run_cell("dk.fit(model, data, steps=1, progress=False, addons=[mine.Buggy()])")
    assert "train/trainer.py" in shown and shown.endswith("ZeroDivisionError: division by zero")
