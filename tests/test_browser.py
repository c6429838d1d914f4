"""The widgets, in real JupyterLab under headless Chromium."""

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

pytestmark = pytest.mark.slow

CELLS = [
    """import diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_table
model, data = tiny_sit(), tiny_table(8)
options = dict(optimizer={"lr": 0.003}, addons=["layersync"], cpu=True, out="first", resume=True)
options["validation"] = {"every": 40, \
"prompts": [{"label": n, "num_inference_steps": 4} for n in (0, 1)]}""",
    "run = dk.fit(model, data, steps=10**6, **options)\nrun",
    """again = dk.fit(model, data, steps=run.step + 2, precision="bf16", **options)
hooks = sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) \
for layer in model.denoiser.modules())
print(f"went on for {again.step - run.step}, leaving {hooks} hooks")""",
    "dk.browse(again)",
    """dk.browse(dk.source(data.add_column("text", ["<b>bold</b> costs $5 or $6"] * 8), \
columns={"label": None}))""",
]
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture
def page(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {
        "name": "python3",
        "display_name": "Python 3",
        "language": "python",
    }
    nbformat.write(notebook, tmp_path / "bench.ipynb")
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
            page = browser.new_page(viewport={"width": 1200, "height": 2600})
            page.set_default_timeout(120_000)
            playwright.expect.set_options(timeout=120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/bench.ipynb?token={token}")
            yield page
            browser.close()
        finally:
            server.terminate()


def test_the_panel_updates_the_run_stops_and_the_slider_moves(page, tmp_path):
    from playwright.sync_api import expect

    def run(number):
        cell = page.locator(".jp-Notebook .jp-CodeCell").nth(number)
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        return cell.locator(".jp-OutputArea")

    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    run(0)
    training = run(1)
    numbers = training.locator(".widget-html", has_text="loss/layersync")
    expect(numbers).to_contain_text(re.compile(r"step\s\d+.*lr\s0.003"))
    expect(numbers).not_to_have_text(numbers.inner_text())
    expect(training.locator(".widget-html img")).to_be_visible()  # the curve
    expect(training.locator(".jp-RenderedImage img")).to_have_count(
        2
    )  # the latest grid, and those before it
    page.screenshot(path=tmp_path / "panel.png")

    page.locator("[data-command='notebook:interrupt-kernel']").first.click()
    expect(training).to_contain_text(", interrupted")
    expect(
        training.locator(".jp-RenderedHTML img")
    ).to_be_visible()  # the panel stays, as a picture
    expect(run(2)).to_contain_text("went on for 2, leaving 0 hooks")

    browser = run(3)
    expect(browser).to_contain_text("first at step")
    assert "first at step 40\n" not in browser.inner_text() + "\n"
    last = browser.locator("img").get_attribute("src")
    handle = browser.locator(".noUi-handle")
    handle.drag_to(browser.locator(".widget-label").first)
    expect(browser.locator("figure")).to_have_text("first at step 40")
    assert browser.locator("img").get_attribute("src") != last

    expect(run(4).locator("figure").first).to_contain_text("<b>bold</b> costs $5 or $6")
    page.screenshot(path=tmp_path / "browsers.png")
