"""REG (Wu et al. 2025), built on the public extension points alone, to prove that they carry it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.core.noising import add_noise
from diffusion_kit.testing import tiny_sit, tiny_table

FEATURES = 16


class Reg(dk.Addon):
    """Denoises an encoder's class token beside the picture, and aligns one block with all of its tokens."""

    needed_to_sample = True

    def __init__(self, block=1):
        super().__init__()
        self.block = block

    @staticmethod
    def encode(pixels):
        """Stands in for DINOv2: a token per 4x4 patch, led by their mean."""
        patches = F.unfold(pixels, 4, stride=4).transpose(1, 2)
        return torch.cat([patches.mean(1, keepdim=True), patches], dim=1)

    def setup(self, model):
        width = model.token_layers[1].in_features
        self.embed = nn.Sequential(nn.Linear(FEATURES, width), nn.LayerNorm(width))
        self.out = nn.Linear(width, FEATURES)
        self.project = nn.Linear(width, FEATURES)

    def stream_shapes(self, model):
        return {"token": (FEATURES,)}

    def before_forward(self, model, step):
        token = self.encode(step.batch.pixels)[:, 0]
        step.streams["token"] = dk.Stream(*add_noise(model.scheduler, token, step.randn_like(token), step.t))

    def hooks(self, model):
        def prepend(layer, args, tokens):
            model.step.extra_tokens += 1
            return torch.cat([self.embed(model.step.streams["token"].noisy)[:, None], tokens], dim=1)

        def split(layer, args):
            model.step.streams["token"].prediction = self.out(args[0][:, 0])
            return args[0][:, 1:]

        first, last = model.token_layers
        yield first.register_forward_hook(prepend)
        yield last.register_forward_pre_hook(split)
        yield dk.tap(model, self.block)

    def losses(self, model, step):
        stream, features = step.streams["token"], self.encode(step.batch.pixels)
        if (kept := step.kept.get(self.block)) is not None:
            assert (kept[:, 0] == 0).all(), "routing dropped the class token"
            features = features.take_along_dim(kept[..., None], dim=1)
        alignment = F.cosine_similarity(self.project(step.taps[self.block]), features, dim=-1).mean()
        return {"token": 0.03 * F.mse_loss(stream.prediction, stream.target), "align": -0.5 * alignment}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data = dk.source(tiny_table(64), holdout=0.2)
    return dk.fit(
        dk.load("sit-nano", data, depth=3, width=32, heads=2),
        data,
        steps=200,
        optimizer={"lr": 5e-3},
        ema={"decay": 0.8},
        addons=[dk.Tread(0.5, start=1, end=1), Reg(block=1)],
        validation={"every": 100},
        out=tmp_path_factory.mktemp("reg"),
        cpu=True,
        progress=False,
    )


def test_every_term_learns_inside_a_route(trained):
    first, last = trained.history[0], trained.history[-1]
    assert last["loss/token"] < first["loss/token"] / 2 and last["loss/align"] < -0.45
    assert last["held_out_loss"] < first["loss/denoise"] / 3
    dark, light = map(np.mean, trained.sample("dark", "light"))
    assert dark < 64 and light > 190


def test_the_sampler_denoises_the_token_too(trained):
    reg, tokens, velocities = trained.model.addons[0], [], []
    with (
        reg.embed.register_forward_pre_hook(lambda layer, args: tokens.append(args[0])),
        reg.out.register_forward_hook(lambda layer, args, out: velocities.append(out)),
    ):
        trained.sample({"label": 0, "guidance_scale": 3, "num_inference_steps": 2})
    told, untold = velocities[:2]
    assert len(tokens) == 4 and tokens[0].std() > 0.5 and not torch.allclose(told, untold)
    assert_close(tokens[2], tokens[0] - 0.5 * (untold + 3 * (told - untold)))  # one guided Euler step


def test_the_export_keeps_it_and_drops_the_route(trained):
    reloaded = dk.load(trained.out)
    assert [type(addon) for addon in reloaded.addons] == [Reg]
    assert reloaded.sample("dark", "light") == trained.sample("dark", "light")

    head = reloaded.addons[0].out.weight.clone()
    with pytest.raises(dk.UserError, match="own Reg already"):
        dk.fit(reloaded, tiny_table(4), steps=1, addons=[Reg()])
    dk.fit(reloaded, tiny_table(4), steps=1, cpu=True, progress=False)
    assert 0 < (reloaded.addons[0].out.weight - head).abs().max() < 2e-4  # one more Adam step, not a fresh head


def test_its_heads_train_alike_in_two_processes():
    def weights(lr, **options):
        addons, sgd = [Reg(), dk.Tread(0.5, 0, 1)], {"name": "sgd", "lr": lr}
        run = dk.fit(
            tiny_sit(), tiny_table(7), steps=3, batch_size=3, optimizer=sgd, addons=addons, cpu=True, **options
        )
        return run.model.denoiser.state_dict() | addons[0].state_dict()

    start, one, two = weights(0), weights(0.1, accumulate=2), weights(0.1, devices=2)
    for name in start:
        assert (two[name] - one[name]).norm() < 1e-3 * (one[name] - start[name]).norm(), name
