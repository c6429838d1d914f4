"""What an earlier release stored still opens. Never rewrite the samples in formats/: add new ones."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.config import fit_config, read_config

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize(("name", "prompt"), [("run-1", {"label": "Bag"}), ("lora-1", {})])
def test_a_stored_export_draws_the_picture_that_it_drew(name, prompt):
    (picture,) = dk.load(FORMATS / name).sample(prompt | {"num_inference_steps": 3})
    assert np.abs(np.array(picture, dtype=int) - np.array(Image.open(FORMATS / f"{name}.png"))).max() <= 1


def test_a_stored_config_still_trains(tmp_path):
    run = fit_config(read_config(FORMATS / "run-1/config.yaml", [f"out={tmp_path}"]))
    assert [row["lr"] for row in run.history] == pytest.approx([0.1, 0.05])
