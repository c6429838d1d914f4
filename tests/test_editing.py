"""Editing models train on their references, with add-ons and through the cache."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.core.hooks import take, tap
from diffusion_kit.core.seeds import generator_for
from diffusion_kit.core.types import reference_role
from diffusion_kit.tiny_pipelines import EDITORS, tiny_model


def each_editor(*quick):
    names = ["flux2", *EDITORS]
    marked = [pytest.param(name, marks=[pytest.mark.sweep] * (name not in quick)) for name in names]
    return pytest.mark.parametrize("name", marked)


def editing_step(model):
    """A step with as many references as `model` takes, up to two, each of another shape."""
    generator = generator_for("editing")
    sizes = [(16, 32), (24, 8)][: model.most_references]
    paired = {
        reference_role(place): torch.rand(2, 3, *size, generator=generator)
        for place, size in enumerate(sizes)
    }
    pixels = torch.rand(2, 3, 16, 24, generator=generator)
    batch = dk.Batch(pixels, ["a fox", "a big cat"], [None, None], ["0", "1"], paired)
    return dk.Denoise(condition_dropout=0).prepare(model, batch, generator)


class Masked(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen[:, None, None]
        self.active = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.active and function is torch.nn.functional.scaled_dot_product_attention:
            own = kwargs.get("attn_mask")
            kwargs["attn_mask"] = self.seen if own is None else own & self.seen
        return function(*args, **kwargs)


@contextmanager
def attending_only_to(seen, block):
    mode = Masked(seen)
    before = block.register_forward_pre_hook(lambda *_: setattr(mode, "active", True))
    after = block.register_forward_hook(lambda *_: setattr(mode, "active", False))
    with mode, before, after:
        yield


@each_editor("flux_kontext", "flux2", "qwen_image_edit_plus")
def test_a_route_keeps_every_reference_and_each_tokens_position(name):
    """A routed block must equal a whole one in which nothing attends to the skipped tokens."""
    model = tiny_model(name)
    _, rows, columns = model.token_grid(editing_step(model).noisy.shape[1:])
    count = rows * columns
    for number in (1, 2):  # a double block and a single one, where they differ
        routed = editing_step(model)
        tread = dk.Tread(start=number, end=number)
        tread.setup(model)
        with tread.attach(model), tap(model, number):
            model.forward(routed).square().mean().backward()
        kept = routed.kept[number]
        assert routed.token_count == count and kept.shape == (2, count // 2)

        whole = editing_step(model)
        references = sum(each[0, 0].numel() for each in whole.references.latents)
        references //= model.patch[1] * model.patch[2]
        text = whole.condition["encoder_hidden_states"].shape[1]
        seen = torch.zeros(2, count, dtype=torch.bool).scatter(1, kept, True)
        seen = torch.nn.functional.pad(seen, (text, references), value=True)
        with attending_only_to(seen, model.blocks[number]), tap(model, number):
            model.forward(whole)
        assert whole.taps[number].shape[1] == count
        assert_close(routed.taps[number], take(whole.taps[number], kept), atol=1e-5, rtol=1e-5)
