"""`fit` in a real Jupyter kernel."""

import nbformat
import pytest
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
