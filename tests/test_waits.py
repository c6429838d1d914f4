"""On a simulated GPU, everything trains and samples with no mixed devices.

An update waits for the GPU once.
"""

import multiprocessing
from collections import Counter

import pytest
import torch
from simulated_gpu import simulated_gpu
from test_methods import METHODS

import diffusion_kit as dk
from diffusion_kit.checking.bench import Bench
from diffusion_kit.core.parts import encoders_of
from diffusion_kit.core.registry import SHORT_NAMES
from diffusion_kit.data.cache.cache import feed_of
from diffusion_kit.data.matching import for_model
from diffusion_kit.evaluate.variants import build_model
from diffusion_kit.testing import (
    Adversarial,
    randomize,
    tiny_dino,
    tiny_sit,
    tiny_table,
    tiny_text_encoder,
    tiny_unet,
    tiny_vae,
)
from diffusion_kit.tiny_pipelines import PIPELINES, tiny_clips, tiny_model, tiny_pipeline

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the simulation needs a machine with no GPU"
)

THE_READ = "diffusion_kit/transfer.py:numbers_of"
FRAMES = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3}


class Watch(dk.Callback):
    """Keeps the waits and the copies of the last update, which is past the one-time checks."""

    def __init__(self, gpu):
        self.gpu = gpu

    def after_step(self, run):
        self.waits, self.sent = Counter(self.gpu.waits), list(self.gpu.sent)
        self.workers = len(multiprocessing.active_children())
        self.gpu.waits.clear()
        self.gpu.sent.clear()


def watched(model, data, **options):
    with simulated_gpu() as gpu:
        options = {"steps": 3, "batch_size": 2, "workers": 0, "progress": False} | options
        run = dk.fit(model, data, callbacks=[watch := Watch(gpu)], **options)
        assert model.device.type == "cuda" and "skipped" not in run.history[-1]
        if not (model.is_decoder or model.needs_control):
            assert run.sample({"num_inference_steps": 2})
    return watch


def test_the_simulation_notices_what_cuda_would():
    with simulated_gpu() as gpu:
        there = torch.ones(2, device="cuda")
        for mixed in [
            lambda: there + torch.ones(2),
            lambda: torch.stack([there.sum(), torch.tensor(1.0)]),
        ]:
            with pytest.raises(RuntimeError, match="both cuda:0 and the CPU"):
                mixed()
        assert (there * torch.tensor(2.0)).is_cuda and not gpu.waits
        torch.ones(2).pin_memory().to("cuda", non_blocking=True)
        assert not gpu.waits
        for waiting in [
            lambda: there.sum().item(),
            lambda: there[there > 0],
            lambda: there.cpu(),
            lambda: torch.ones(2).to(there),
            lambda: torch.ones(2).to("cuda", non_blocking=True),
            lambda: torch.tensor([1], device="cuda"),
        ]:
            gpu.waits.clear()
            waiting()
            assert gpu.waits == ["test_waits/test_waits.py:<lambda>"]


@pytest.mark.parametrize("family", PIPELINES)
def test_a_family_on_its_cache(family, tmp_path):
    model = dk.load(tiny_model(family, prediction=None), lora={"rank": 2}, dtype="bf16")
    options = dict(
        gradient_checkpointing=True, addons=["tread"] * model.has_tokens, objective={"min_snr": 5}
    )
    assert watched(
        model, tiny_clips(2, 16, FRAMES.get(family)), cache=tmp_path, **options
    ).waits == {THE_READ: 1}


def test_the_stock_qwen_image_waits_too_if_a_caption_is_padded(tmp_path):
    stock = "diffusers/transformer_qwenimage.py:compute_text_seq_len_from_mask"
    assert watched(
        dk.load(tiny_pipeline("qwen_image")), tiny_clips(2, 16), cache=tmp_path
    ).waits == {
        THE_READ: 1,
        stock: 1,
    }


@pytest.mark.parametrize("family", PIPELINES)
def test_a_family_with_no_cache_adds_no_wait_to_those_of_its_stock_encoders(family):
    watch = watched(tiny_model(family), tiny_clips(4, 16, FRAMES.get(family)))
    assert {
        place: count for place, count in watch.waits.items() if place.startswith("diffusion_kit")
    } == {THE_READ: 1}


def test_two_optimizers_wait_once_for_each_phase():
    watch = watched(tiny_sit(), tiny_table(4), objective=Adversarial(), precision="bf16")
    assert watch.waits == {THE_READ: 2}


@pytest.mark.parametrize(
    "family", ["sit", *(pytest.param(name, marks=pytest.mark.sweep) for name in PIPELINES)]
)
def test_dmd2_waits_once_more_on_the_students_turn(family, tmp_path):
    model = dk.load(tiny_model(family, prediction=None), lora={"rank": 2})
    options = dict(objective={"name": "dmd2", "critic_updates": 2}, cache=tmp_path)
    waits = watched(model, tiny_clips(2, 16, FRAMES.get(family)), **options).waits
    if family == "qwen_image":  # the stock model's own, as above
        del waits["diffusers/transformer_qwenimage.py:compute_text_seq_len_from_mask"]
    assert waits == {THE_READ: 2}


def latent_sit(**options):
    return dk.load(
        "sit-nano",
        tiny_table(2),
        vae=tiny_vae(),
        depth=3,
        width=16,
        heads=2,
        patch_size=2,
        **options,
    )


@pytest.mark.parametrize("name", sorted(SHORT_NAMES["addon"].keys() - {"preservation"}))
def test_an_addon(name):
    settings = {"encoder": tiny_dino(), "head_width": 8} if name in ("repa", "reg") else {}
    assert watched(latent_sit(), tiny_table(4), addons=[{"name": name} | settings]).waits == {
        THE_READ: 1
    }


def test_preservation_adds_no_wait_to_those_of_the_stock_text_encoder():
    model = latent_sit(text_encoder=tiny_text_encoder(), lora={"rank": 1})
    randomize(model.denoiser)
    stock = "transformers/masking_utils.py:_ignore_bidirectional_mask_sdpa"
    watch = watched(model, tiny_clips(4), addons=[dk.Preservation("fox", "dog")])
    assert watch.waits == {THE_READ: 1, stock: 3}


@pytest.mark.parametrize("name", SHORT_NAMES["objective"])
def test_an_objective(name):
    if name == "decode":
        model = dk.load(tiny_vae().module.requires_grad_())
    else:
        model = latent_sit(two_times=True) if name == "meanflow" else tiny_model("sit")
    settings = {"num_inference_steps": 2} if name == "distill" else {}
    data = tiny_table(4) if name == "meanflow" else tiny_clips(4)
    watch = watched(model, data, objective={"name": name} | settings)
    assert watch.waits == {THE_READ: 1}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_waits_once_for_each_phase(name, tmp_path):
    trick, shared, _ = METHODS[name]
    options = Bench(trick, {"batch_size": 2} | shared, tmp_path).arguments
    data = options.pop("data")
    model = build_model(options.pop("model"), data, 0)
    options |= {"steps": 3, "cpu": False, "precision": "bf16", "out": tmp_path / "run"}
    if name == "post-hoc EMA":  # only writing a snapshot waits
        options["ema"] = {"snapshot_every": 100}

    expected = {THE_READ: 2 if name.startswith(("dmd2", "decoder")) else 1}
    if name == "ot coupling":  # the host solves each micro-batch's assignment
        expected["diffusion_kit/coupling.py:paired_noise"] = options["accumulate"]
    assert watched(model, data, **options).waits == expected


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3"])
def test_a_controlnet(family, tmp_path):
    data = [row | {"control": row["image"].flip(-1)} for row in tiny_clips(4, 16)]
    model = dk.load(tiny_model(family, prediction=None), controlnet=True)
    assert watched(model, data, cache=tmp_path).waits == {THE_READ: 1}


@pytest.mark.parametrize(
    "options",
    [
        {
            "log": {"gradients": True},
            "accumulate": 3,
            "clip_norm": 0.01,
            "clip_value": 0.01,
            "ema": 0.1,
        },
        {"optimizer": "muon", "addons": [dk.Repa(tiny_dino(), variant="irepa")]},
        {"precision": "fp16", "steps": 6},
    ],
    ids=["statistics", "muon", "fp16"],
)
def test_a_setting(options, tmp_path):
    assert watched(tiny_sit(), tiny_table(4), out=tmp_path, **options).waits == {THE_READ: 1}


def test_a_ddpm():
    assert watched(dk.load(tiny_unet()), tiny_table(4)).waits == {THE_READ: 1}


def test_a_sit_that_reads_text_from_the_cache_and_encodes_random_crops(tmp_path):
    data = dk.source(tiny_clips(4, 16), resolution=(8, 16), crop="random")
    assert watched(latent_sit(text_encoder=tiny_text_encoder()), data, cache=tmp_path).waits == {
        THE_READ: 1
    }


def test_by_default_workers_read_ahead_and_the_cache_travels_in_its_own_dtype(tmp_path):
    before = len(multiprocessing.active_children())
    watch = watched(
        latent_sit(), tiny_table(4), workers=None, cache={"path": tmp_path, "dtype": "fp16"}
    )
    assert watch.workers > before and watch.waits == {THE_READ: 1}
    assert max(watch.sent, key=lambda copy: copy[1]) == (
        torch.float16,
        2 * 2 * 4 * 4 * 4,
    )  # means and deviations


def test_what_the_loader_pins_is_all_that_is_copied(tmp_path):
    model = latent_sit(text_encoder=tiny_text_encoder())
    data = dk.source(tiny_clips(2))
    cache = dk.Cache(tmp_path)
    cache.fill(model, data)
    feed = feed_of(for_model(data, model), encoders_of(model), cache, needs_pixels=True)
    with simulated_gpu() as gpu:
        loaded = feed.read([(0, 0), (0, 1)], 0).pin_memory()
        pinned = set(gpu.pinned)
        batch = feed.complete(loaded, torch.device("cuda"))
        assert batch.encoded["latents"]["mean"].is_cuda and batch.pixels.is_cuda
    assert len(pinned) == len(gpu.sent) == 3 and not gpu.waits  # pixels, latents and captions


def test_an_encoder_that_overflows_in_mid_run_is_named_and_the_run_resumes(tmp_path):
    class Overflow(dk.Callback):
        def after_step(self, run):
            if run.step == 1:
                run.model.vae.module.quant_conv.bias.data.fill_(torch.inf)

    def train():
        torch.manual_seed(0)
        return dk.fit(
            latent_sit(), tiny_table(4), steps=4, out=tmp_path, resume=True, callbacks=[Overflow()]
        )

    with pytest.raises(dk.UserError, match="The Vae gives values that are not finite"):
        train()
    run = train()
    assert run.skipped == 1 and [row["step"] for row in run.history] == [1, 3, 4]
