"""Widgets, errors and the stop button, in real JupyterLab under headless Chromium.

One notebook on one kernel goes through every case, since starting them takes most of the time.
Screenshots in the light and the dark theme are left in the test's `tmp_path`.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import nbformat
import pytest

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, tiny_sit, tiny_table

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra")
expect = playwright.expect

PATIENCE = 120_000  # milliseconds
SETUP = """
import pathlib, shutil, time, diffusion_kit as dk
from diffusion_kit.testing import Interrupt, tiny_sit, tiny_table

for name, rows in [("photos/cats", range(36)), ("drawings", range(40, 50))]:
    pathlib.Path(name).mkdir(parents=True)
    for number, row in zip(rows, tiny_table(50).select(rows)):
        row["image"].save(f"{name}/{number:02}.png")
        pathlib.Path(f"{name}/{number:02}.txt").write_text("<b>bold</b> costs $5 or $6")

class Slowly(dk.Callback):  # leaves the processor to the browser
    def after_step(self, run):
        time.sleep(0.05)

data = dk.chain(*(dk.source(name, holdout=0.2) for name in ["photos", "drawings"]))
model = dk.load("sit-nano", data, depth=4, width=32, heads=2)
dk.fit(model, data, steps=1, seed=1, progress=False)  # so that the next run is a fine-tune
options = dict(optimizer={"lr": 0.003}, addons=["layersync"], callbacks=[Slowly()], batch_size=4)
options |= dict(cpu=True, out="first", resume=True)
options["validation"] = {"every": 20, "prompts": [{"num_inference_steps": 2}] * 4}
"""
RESUME = """
again = dk.fit(model, data, steps=run.step + 2, precision="bf16", **options)
layers = model.denoiser.modules()
hooks = sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in layers)
print(f"went on for {again.step - run.step}, leaving {hooks} hooks")
"""
SWEEP = """
runs = []
for seed in range(2):
    runs.append(dk.fit(tiny_sit(), tiny_table(4), steps=10**6, callbacks=[Slowly()], seed=seed))
"""
BAR = """
from diffusion_kit.core.io.bars import progress_bar  # as `compare`, `score` and the cache show it
for _ in progress_bar(range(3), "Counting"):
    pass
"""
EARLY = """
early = dict(steps=9, validation={"every": 5}, callbacks=[Interrupt(1)], progress=False)
dk.browse(dk.fit(tiny_sit(), tiny_table(4), out="early", **early))
"""
DUPLICATES = """
shutil.copytree("drawings", "twice")
for number in range(40, 50):
    shutil.copy(f"twice/{number}.png", f"twice/copy-of-{number}.png")
dk.source("twice", holdout=0.5)
"""
CELLS = {
    "setup": SETUP,
    "first": "run = dk.fit(model, data, steps=10**6, **options)\nrun",
    "second": 'dk.fit(model, data, steps=1, out="second")',
    "resume": RESUME,
    "runs": "dk.browse(again)",
    "data": "dk.browse(data)",
    "watch": 'dk.watch("elsewhere")',
    "sweep": SWEEP,
    "kept": "runs",
    "bar": BAR,
    "early": EARLY,
    "duplicates": DUPLICATES,
    "typo": 'dk.fit(model, data, steps=1, optimizer={"weight_decy": 0.01})',
    "debug": "%debug",
    "rule": 'dk.fit(model, data, steps=1, seed=2, optimizer={"rules": [("blokcs.0", 0.1)]})',
    "learning_rate": 'dk.fit(model, data, steps=1, optimizer={"learning_rate": 0.01})',
    "LR": 'dk.fit(model, data, steps=1, optimizer={"LR": 0.01})',
}
CELLS = {name: code.strip() for name, code in CELLS.items()}
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # keeps every cell in the page
    "apputils-extension/notification": {"fetchNews": "false"},
}
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture
def page(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    notebook.metadata.kernelspec = {
        "name": "python3",
        "display_name": "Python 3",
        "language": "python",
    }
    nbformat.write(notebook, tmp_path / "bench.ipynb")
    for plugin, settings in SETTINGS.items():
        file = tmp_path / f".jupyter/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    lab = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--allow-root",
        "--no-browser",
        "--ip=127.0.0.1",
        f"--port={port}",
    ]
    lab += [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.port_retries=0",
    ]
    lab += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {
        f"JUPYTER_{name}_DIR": str(tmp_path / ".jupyter") for name in ("CONFIG", "DATA", "RUNTIME")
    }
    environment = os.environ | private | {"JUPYTER_TOKEN": token}
    with (
        subprocess.Popen(lab, cwd=tmp_path, env=environment) as server,
        playwright.sync_playwright() as driver,
    ):
        try:
            for _ in range(600):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
            page = browser.new_page(viewport={"width": 1200, "height": 1400})
            page.set_default_timeout(PATIENCE)
            expect.set_options(timeout=PATIENCE)
            page.on("dialog", lambda dialog: dialog.accept())  # leave, in spite of unsaved changes
            page.goto(f"http://127.0.0.1:{port}/lab/tree/bench.ipynb?token={token}")
            yield page
            browser.close()
        finally:
            server.terminate()


class Lab:
    """What a person does with the notebook of `CELLS`, which lies in `folder`."""

    def __init__(self, page, folder):
        self.page = page
        self.folder = folder
        self.status = page.locator("#jp-main-statusbar")

    def cell(self, name):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(list(CELLS).index(name))

    def output(self, name):
        return self.cell(name).locator(".jp-OutputArea")

    def run(self, name):
        self.cell(name).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")
        return self.output(name)

    def run_after_stop(self, name):
        """A cell that is sent before the stopped one has ended is cancelled, so try again."""
        prompt = self.cell(name).locator(".jp-InputPrompt")
        for _ in range(100):
            self.run(name)
            expect(prompt).not_to_have_text("[*]:")
            if prompt.inner_text() != "[ ]:":
                break
        return self.output(name)

    def menu(self, title, *items):
        self.page.locator(".lm-MenuBar").get_by_text(title, exact=True).click()
        for item in items:
            self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def stop(self):
        self.page.locator("[data-command='notebook:interrupt-kernel']").first.click()

    def save_and_reload(self):
        with self.page.expect_response(
            lambda r: r.request.method == "PUT" and "/contents/" in r.url
        ):
            self.page.keyboard.press("Control+s")
        self.page.reload()

    def screenshots(self, *names):
        """Of these cells in the light theme, and then in the dark one, which stays."""
        for name in names:
            self.cell(name).screenshot(path=self.folder / f"{name}-light.png")
        self.menu("Settings", "Theme", "JupyterLab Dark")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
        for name in names:
            self.cell(name).screenshot(path=self.folder / f"{name}-dark.png")


def shows(output, text):
    """Wait until `text` is in what a reader can see of `output`."""
    expect(output).to_contain_text(text, use_inner_text=True)


def pictures(output):
    return output.locator("img:visible")


def moves(training):
    """Wait until the numbers, the curve and the grid of a run have each changed."""
    numbers = training.locator(".widget-html", has_text="loss/layersync")
    expect(numbers).to_be_visible()
    expect(numbers).not_to_have_text(numbers.text_content())
    expect(pictures(training)).to_have_count(3)  # the curve, the latest grid, and those before it
    for picture in pictures(training).all():
        expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))


def stopping_ends_run_all(lab):
    expect(lab.status).to_contain_text("Idle")
    lab.menu("Run", "Run All Cells")
    training = lab.output("first")
    shows(training, re.compile(r"\d+/1000000.*lr\s0.003", re.DOTALL))
    shows(training, re.compile(r"held_out_loss/photos\s\d.*held_out_loss/drawings\s\d"))
    moves(training)

    lab.stop()
    shows(training, "It goes on from there with resume=True")
    shows(training, ", interrupted")
    expect(lab.cell("LR").locator(".jp-InputPrompt")).to_have_text("[ ]:")
    assert not (lab.folder / "second").exists() and any(lab.folder.glob("first/checkpoints/*"))
    expect(training.locator(".jp-RenderedHTML img:visible")).to_have_count(3)  # the panel stays


def the_panel_outlasts_a_reload(lab):
    training = lab.run("first")
    shows(training, "Resuming from step")
    expect(training.locator(".widget-html", has_text="loss/layersync")).to_be_visible()
    lab.save_and_reload()
    moves(training)
    assert "Loading widget" not in training.inner_text()
    expect(training.locator("progress:visible")).to_have_count(1)
    lab.page.screenshot(path=lab.folder / "reloaded.png")

    lab.stop()
    shows(lab.run_after_stop("resume"), "went on for 2, leaving 0 hooks")


def the_browsers_move(lab):
    runs = lab.run("runs")
    figure = runs.locator("figure:visible")
    expect(runs.locator(".noUi-handle")).to_be_visible()
    expect(figure).to_have_text(re.compile(r"first at step [1-9]"))
    last = pictures(runs).get_attribute("src")
    runs.locator(".noUi-handle").drag_to(runs.locator(".widget-label:visible").first)
    expect(figure).to_have_text("first at step 0")
    assert pictures(runs).get_attribute("src") != last

    data = lab.run("data")
    expect(data.locator("select").first.locator("option")).to_have_text(["photos", "drawings"])
    shows(data, re.compile(r"cats/0\d.png.*<b>bold</b> costs \$5 or \$6", re.DOTALL))
    trained_on = len(dk.source(lab.folder / "photos", holdout=0.2))
    assert 24 < trained_on <= 36
    data.locator("input").fill("3")
    data.locator("input").press("Enter")
    shows(data, "Page 3 of 3")
    expect(pictures(data)).to_have_count(trained_on - 24)


def a_run_elsewhere_can_be_watched(lab):
    watching = lab.run("watch")
    shows(watching, "Waiting for one to begin")

    validation = {"every": 2, "prompts": {"num_inference_steps": 2}}
    options = dict(validation=validation, out=lab.folder / "elsewhere", cpu=True, progress=False)
    dk.fit(tiny_sit(), tiny_table(4), steps=4, callbacks=[Interrupt(2)], **options)
    shows(watching, "2/4")
    expect(pictures(watching)).to_have_count(2)  # the curve and the grid
    dk.fit(tiny_sit(), tiny_table(4), steps=4, resume=True, **options)
    shows(watching, "4/4")
    shows(watching, "has finished")


def stopping_ends_a_sweep(lab):
    sweep = lab.run("sweep")
    shows(sweep, "loss/denoise")
    lab.stop()
    shows(sweep, "starts no other run")
    expect(lab.run_after_stop("kept")).to_have_text(re.compile(r"\[Run: [^:]*interrupted\]"))


def advice_is_true(lab):
    shows(lab.run("early"), "has no grid yet. It draws one every 5 steps")
    shows(lab.run("duplicates"), re.compile(r"copy-of-4\d\.png"))


def mistakes_are_short(lab):
    def mistake(name, message):
        shows(output := lab.run(name), message)
        text = output.inner_text().strip()
        assert text.startswith("UserError") and text.endswith(CELLS[name])
        assert len(text.splitlines()) < 10

    mistake("rule", "blokcs")
    mistake("learning_rate", "Did you mean 'lr'")
    mistake("LR", "Did you mean 'lr'")
    mistake("typo", "Did you mean 'weight_decay'")
    debugger = lab.run("debug")
    for command in ("where", "quit"):
        debugger.locator("input").last.fill(command)
        debugger.locator("input").last.press("Enter")
        shows(debugger, "settings_of")
        expect(debugger.locator("input")).to_have_count(int(command != "quit"))


def a_new_kernel_shows_the_first_views(lab):
    shows(lab.run("bar"), "Counting 3/3")
    lab.menu("Kernel", "Shut Down Kernel")
    expect(lab.status).to_contain_text("No Kernel")
    lab.save_and_reload()
    # Wait until the page has given up on the widgets. It says so where no reader can see it.
    for name in ("runs", "data"):
        expect(lab.output(name)).to_contain_text("Error displaying widget")
    expect(lab.output("runs").locator("figure:visible")).to_have_text(re.compile("at step [1-9]"))
    shows(lab.output("data"), "Page 1 of 3")
    shows(lab.output("bar"), "Counting 3/3")
    for name, count in [("resume", 3), ("data", 12), ("watch", 2)]:
        expect(pictures(lab.output(name))).to_have_count(count)
    assert "displaying widget" not in lab.page.locator(".jp-Notebook").inner_text()
    lab.output("data").scroll_into_view_if_needed()
    lab.page.screenshot(path=lab.folder / "reopened.png")


def test_a_session_in_jupyterlab(page, tmp_path):
    lab = Lab(page, tmp_path)
    try:
        stopping_ends_run_all(lab)
        the_panel_outlasts_a_reload(lab)
        the_browsers_move(lab)
        a_run_elsewhere_can_be_watched(lab)
        stopping_ends_a_sweep(lab)
        advice_is_true(lab)
        mistakes_are_short(lab)
        lab.screenshots("first", "runs", "data", "watch", "sweep", "typo")
        a_new_kernel_shows_the_first_views(lab)
    finally:
        page.screenshot(path=tmp_path / "last.png")
