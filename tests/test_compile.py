"""The default compiler, which needs a C++ toolchain and some time."""

import shutil

import pytest
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt, assert_same, tiny_sit, tiny_table


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_compiled_blocks_train_as_plain_ones_and_resume_exactly(tmp_path):
    options = dict(steps=4, optimizer={"name": "sgd", "lr": 0.1}, cpu=True, progress=False)
    plain, compiled = (dk.fit(tiny_sit(), tiny_table(4), compile=on, **options) for on in (False, True))
    assert_close(compiled.model.denoiser.state_dict(), plain.model.denoiser.state_dict())

    options |= dict(compile=True, validation={"every": 1}, out=tmp_path, resume=True)
    for callbacks in ([Interrupt(2)], []):
        resumed = dk.fit(tiny_sit(), tiny_table(4), callbacks=callbacks, **options)
    assert_same(resumed, compiled)
