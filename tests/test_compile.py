"""The default compiler and its choice of dynamic shapes. It needs a C++ toolchain and some time."""

import shutil

import pytest
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, assert_same, tiny_sit, tiny_table
from diffusion_kit.tiny_pipelines import PIPELINES, tiny_pipeline


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_compiled_blocks_train_as_plain_ones_and_resume_exactly(tmp_path):
    options = dict(steps=4, optimizer={"name": "sgd", "lr": 0.1}, cpu=True, progress=False)
    plain, compiled = (
        dk.fit(tiny_sit(), tiny_table(4), compile=on, **options) for on in (False, True)
    )
    assert_close(compiled.model.denoiser.state_dict(), plain.model.denoiser.state_dict())

    options |= dict(compile=True, validation={"every": 1}, out=tmp_path, resume=True)
    for callbacks in ([Interrupt(2)], []):
        resumed = dk.fit(tiny_sit(), tiny_table(4), callbacks=callbacks, **options)
    assert_same(resumed, compiled)


@pytest.mark.parametrize("name", sorted(PIPELINES.keys() - {"dit"}))
def test_a_family_knows_whether_its_text_varies_in_length(name):
    model = dk.load(tiny_pipeline(name))
    short, long = (model.condition([caption], [None]) for caption in ("a", "a big red fox"))
    assert model.ragged_text == any(
        getattr(short[key], "shape", 0) != getattr(long[key], "shape", 0) for key in short
    )
