"""`fit` in a real Jupyter kernel."""

import nbformat
from nbclient import NotebookClient

SETUP = """
import torch, diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_table

class Shrink(dk.Addon):
    def losses(self, model, step):
        return {"shrink": step.prediction.square().mean()}

options = dict(steps=4, batch_size=2, optimizer={"name": "sgd", "lr": 0.1}, addons=[Shrink()], cpu=True)
options["validation"] = {"every": 2}
"""
CHECK = """
start, ours = tiny_sit().denoiser.state_dict(), model.denoiser.state_dict()
for name, weight in one.model.denoiser.state_dict().items():
    assert (ours[name] - weight).norm() < 1e-3 * (weight - start[name]).norm(), name
two.plot()
"""


def test_one_process_then_two_with_an_addon_from_a_cell(tmp_path):
    sources = [
        SETUP,
        "one = dk.fit(tiny_sit(), tiny_table(5), accumulate=2, **options)",
        "model = tiny_sit(); two = dk.fit(model, tiny_table(5), devices=2, **options)",
        CHECK,
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute(cwd=tmp_path)

    def shown(cell, kind):
        return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]

    for cell in notebook.cells[1:3]:
        assert len(shown(cell, "application/vnd.jupyter.widget-view+json")) == 1
        assert len(shown(cell, "image/png")) == 1  # the second grid took the place of the first
    assert len(shown(notebook.cells[3], "image/png")) == 1
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"].values()
    assert [w["state"]["value"] for w in widgets if w["model_name"] == "FloatProgressModel"] == [4, 4]
