"""On a simulated card, a text encoder that does not fit is never on it beside the denoiser."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from simulated_gpu import simulated_gpu

import diffusion_kit as dk
from diffusion_kit.tiny_pipelines import PIPELINES, randomize_lora, tiny_clips, tiny_pipeline

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the simulation needs a machine with no GPU"
)
QUICK = ("flux", "qwen_image")
SMALL = {"height": 8, "width": 8, "num_inference_steps": 2}


def blocks_of(encoder):
    """transformers' own mark of a block, which the code under test does not use."""
    names = {
        name for m in encoder.modules() for name in getattr(m, "_no_split_modules", None) or ()
    }
    return [
        m for m in encoder.modules() if type(m).__name__ in names and "Embed" not in str(type(m))
    ]


@contextmanager
def card(model, is_full):
    """Yields the most bytes of the text encoder's blocks that are on the card as a layer runs."""
    blocks = blocks_of(model.text_encoder.module)
    most = [0]
    with simulated_gpu() as gpu:

        def count(*_):
            held = [p for block in blocks for p in block.parameters() if gpu.holds(p)]
            most[0] = max(most[0], sum(p.nbytes for p in held))

        layers = [m for m in model.text_encoder.module.modules() if isinstance(m, torch.nn.Linear)]
        hooks = [layer.register_forward_pre_hook(count) for layer in layers]
        free = 10**9 // 4 if is_full else 10**9
        with patch.object(torch.accelerator, "get_memory_info", lambda device: (free, 10**9)):
            yield most
    for hook in hooks:
        hook.remove()


def sizes_of(model):
    blocks = blocks_of(model.text_encoder.module)
    return [sum(p.nbytes for p in block.parameters()) for block in blocks]


def addresses(model):
    return [p.data_ptr() for p in model.text_encoder.module.parameters()]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.sweep])
        for name in PIPELINES
        if name != "dit"
    ],
)
def test_sampling_on_a_full_card_brings_one_block_at_a_time(family):
    drawn = {}
    for is_full in (False, True):
        model = dk.load(tiny_pipeline(family))
        before = addresses(model)
        with card(model, is_full) as most:
            prompt = SMALL | {"prompt": "a fox", "num_frames": model.frames and 1}
            drawn[is_full] = model.to("cuda").sample(prompt, output="tensor")
        sizes = sizes_of(model)
        assert most[0] == (max(sizes) if is_full else sum(sizes))
        assert addresses(model) == before, "the host has a second copy"
    assert torch.equal(drawn[True], drawn[False])


@pytest.mark.parametrize("cached", [False, True])
def test_training_and_validation_on_a_full_card_do_too(cached, tmp_path):
    histories = {}
    for is_full in (False, True):
        model = dk.load(tiny_pipeline("flux"), lora={"rank": 2})
        randomize_lora(model)
        before = addresses(model)
        options = {
            "validation": {"prompts": [SMALL | {"prompt": "an owl"}], "every": 1},
            "cache": tmp_path / str(is_full) if cached else None,
        }
        with card(model, is_full) as most:
            run = dk.fit(
                model, tiny_clips(4), steps=2, batch_size=2, workers=0, progress=False, **options
            )
        sizes = sizes_of(model)
        assert most[0] == (max(sizes) if is_full else sum(sizes))
        assert addresses(model) == before, "the host has a second copy"
        histories[is_full] = [row["loss"] for row in run.history]
    assert histories[True] == histories[False]


def test_an_encoder_that_was_edited_on_the_card_keeps_the_edit():
    model = dk.load(tiny_pipeline("flux"), lora={"rank": 2})
    table = next(model.text_encoder.module.parameters())
    expected = table.detach() + 1

    class Edit(dk.Callback):
        def after_step(self, run):
            assert table.is_cuda
            table.data += 1

    with card(model, is_full=False):
        dk.fit(
            model,
            tiny_clips(2),
            steps=1,
            batch_size=2,
            workers=0,
            callbacks=[Edit()],
            progress=False,
        )
    assert torch.equal(table, expected)
