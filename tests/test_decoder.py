"Decoders that train with all three terms, for pictures and for clips."

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import tiny_dino, tiny_vae
from diffusion_kit.tiny_pipelines import tiny_clips, tiny_pipeline


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def vae_of(name):
    vae = tiny_vae().module if name == "pictures" else tiny_pipeline(name).vae
    return vae.requires_grad_()


def objective():
    return {
        "name": "decode",
        "loss": "l1",
        "perceptual_network": tiny_dino(),
        "adversarial_weight": 0.5,
        "adversarial_start": 0.25,
        "critic_width": 4,
        "critic_depth": 2,
    }


def trained(name, frames, **options):
    data = dk.source(tiny_clips(8, 16, frames), holdout=0.3)
    options = {"steps": 2, "batch_size": 1, "cpu": True, "progress": False} | options
    return dk.fit(vae_of(name), data, objective=objective(), **options)


@pytest.mark.parametrize("dtype", ["fp32", swept("bf16")])
@pytest.mark.parametrize(
    "name, frames",
    [
        ("wan", 5),
        swept("wan", None),
        swept("hunyuan_video", 5),
        swept("ltx", 5),
        swept("qwen_image", None),
    ],
)
def test_a_video_vae_validates_and_reopens_in_diffusers(name, frames, dtype, tmp_path):
    options = {"gradient_checkpointing": True, "trainable_dtype": dtype, "optimizer": {"lr": 0.01}}
    run = trained(name, frames, out=tmp_path, validation={"every": 2}, **options)
    assert {"loss/adversarial", "held_out_psnr", "held_out_perceptual_distance"} <= set(
        run.history[-1]
    )
    assert any(tmp_path.glob("samples/*.mp4")) == bool(frames)

    before = vae_of(name)
    stock = type(before).from_pretrained(tmp_path / "final")
    assert_close(stock.encoder.state_dict(), before.encoder.state_dict(), atol=0, rtol=0)
    clips = torch.rand(1, 3, frames or 1, 16, 16)
    assert not torch.allclose(stock(clips).sample, before(clips).sample, atol=1e-3)
    for model in (run.model, dk.load(tmp_path)):
        decoded = model.decode(model.encode(clips)).float()
        assert_close(decoded, stock(clips).sample, atol=1e-4 if dtype == "fp32" else 0.15, rtol=0)


def weights_of(run):
    return run.model.denoiser.state_dict() | run.settings.objective.state_dict()


class Crash(dk.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, run):
        if run.step == self.step:
            raise ZeroDivisionError


@pytest.mark.sweep
def test_a_video_vae_resumes_bit_for_bit(tmp_path):
    options = {"steps": 4, "ema": {"decay": 0.9}}
    whole = trained("wan", 5, **options)
    options |= {"out": tmp_path, "checkpoint": {"every": 2}}
    with pytest.raises(ZeroDivisionError):
        trained("wan", 5, callbacks=[Crash(3)], **options)
    resumed = trained("wan", 5, resume=True, **options)
    assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_video_vae_on_two_ranks_gives_what_accumulation_gives():
    options = {"steps": 3, "optimizer": {"name": "sgd", "lr": 0.1}}
    one = trained("wan", 5, accumulate=2, **options)
    two = trained("wan", 5, devices=2, gradient_checkpointing=True, **options)
    assert_close(weights_of(two), weights_of(one))
    assert two.history[-1] == pytest.approx(one.history[-1], abs=1e-5)


@pytest.mark.sweep
def test_compare_judges_decoders_by_their_reconstructions():
    result = dk.compare(
        {"no critic": {"objective": {"adversarial_weight": 0}}, "critic": {}},
        vae_of("pictures"),
        dk.source(tiny_clips(16), holdout=0.4),
        seeds=1,
        steps=2,
        objective=objective(),
        quality={"encoder": nn.AvgPool2d(4)},
        cpu=True,
        progress=False,
    )
    for column in ("held_out_psnr", "held_out_perceptual_distance"):
        logged = [runs[0].history[-1][column] for runs in result.runs.values()]
        assert list(result.table[column]) == logged and logged[0] != logged[1]
    assert len(result.plot().axes) == 6


class OwnCritic(dk.Decode):
    def __init__(self, normalised):
        super().__init__(adversarial_weight=1, adversarial_start=0, critic_optimizer={"lr": 0.02})
        self.normalised = normalised

    def setup(self, model):
        self.critic = nn.Sequential(self.normalised(nn.Conv2d(3, 4, 3)), nn.Conv2d(4, 1, 1))


def batch_norm(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(4), nn.LeakyReLU(0.2))


@pytest.mark.parametrize(
    "normalised", [batch_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_a_critic_with_buffers_learns_in_bf16_as_in_fp32(normalised):
    options = {"steps": 12, "batch_size": 2, "cpu": True, "progress": False}
    options["optimizer"] = {"lr": 1e-9}  # so that both critics face the same decoder
    losses = {}
    for dtype in ("fp32", "bf16"):
        own = OwnCritic(normalised)
        run = dk.fit(
            vae_of("pictures"), tiny_clips(2, 16), objective=own, trainable_dtype=dtype, **options
        )
        losses[dtype] = [row["loss/critic"] for row in run.history]
    assert own.critic[-1].weight.dtype == torch.bfloat16
    assert losses["bf16"] == pytest.approx(losses["fp32"], abs=0.005)
    assert losses["bf16"][-1] < losses["bf16"][0] - 0.02
