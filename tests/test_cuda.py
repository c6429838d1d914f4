"""What only a GPU can show."""

import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import (
    Interrupt,
    randomize,
    tiny_dino,
    tiny_sit,
    tiny_table,
    tiny_text_encoder,
    tiny_unet,
    tiny_vae,
)
from diffusion_kit.tiny_pipelines import FAMILIES, tiny_clips, tiny_model, tiny_pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def lora_unet():
    model = dk.load(tiny_unet(), lora={"rank": 2, "targets": ["conv1", "to_v"]})
    randomize(model.denoiser)
    return model


@pytest.mark.parametrize(("make", "addons"), [(tiny_sit, ["tread"]), (lora_unet, [])])
def test_a_gpu_trains_and_samples_as_the_cpu_does(make, addons):
    options = dict(
        steps=4, batch_size=3, accumulate=2, optimizer={"name": "sgd", "lr": 0.05}, addons=addons
    )
    prompt = {"num_inference_steps": 3}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        cpu, gpu = (
            dk.fit(make(), tiny_table(7), cpu=cpu, ema={"decay": 0.5}, **options)
            for cpu in (True, False)
        )
        pictures = [np.array(run.sample(prompt)[0], dtype=int) for run in (cpu, gpu)]
    assert (cpu.model.device.type, gpu.model.device.type) == ("cpu", "cuda")
    start, ours = make().denoiser.state_dict(), gpu.model.denoiser.state_dict()
    for name, weight in cpu.model.denoiser.state_dict().items():
        assert (ours[name].cpu() - weight).norm() <= 1e-3 * (weight - start[name]).norm(), name
    assert np.abs(pictures[0] - pictures[1]).max() <= 1


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_half_precision_learns_and_exports(precision, dtype, tmp_path):
    data, seen = dk.source(tiny_table(64), holdout=0.2), set()
    model = dk.load("sit-nano", data, depth=3, width=32, heads=2)
    model.denoiser.out_proj.register_forward_hook(
        lambda layer, args, out: seen.add((layer.training, out.dtype))
    )
    options = dict(
        addons=["tread"], ema={"decay": 0.8}, validation={"every": 100}, workers=2, out=tmp_path
    )
    dk.fit(model, data, steps=200, optimizer={"lr": 5e-3}, precision=precision, **options)

    assert seen == {(True, dtype), (False, torch.float32)}
    assert {p.dtype for p in model.denoiser.parameters()} == {torch.float32}
    dark, light = map(np.mean, dk.load(tmp_path).sample("dark", "light"))
    assert dark < 64 and light > 190


def test_an_fp16_overflow_skips_the_update_and_is_logged():
    class Steep(dk.Addon):
        def losses(self, model, step):
            return {"steep": 1000 * step.prediction.float().square().mean()}

    options = dict(precision="fp16", addons=[Steep()], ema={"decay": 0.5})
    first = dk.fit(tiny_sit(), tiny_table(4), steps=1, **options)
    assert first.history[0]["skipped"] == 1
    assert_close(
        first.model.denoiser.state_dict(),
        tiny_sit().to("cuda").denoiser.state_dict(),
        atol=0,
        rtol=0,
    )
    assert "skipped" not in dk.fit(tiny_sit(), tiny_table(4), steps=30, **options).history[-1]


def test_dropout_on_a_gpu_follows_the_seed():
    def losses():
        torch.rand(1, device="cuda")
        outside = torch.cuda.get_rng_state()
        run = dk.fit(
            tiny_unet(dropout=0.5), tiny_table(4), steps=3, optimizer={"name": "sgd", "lr": 0}
        )
        assert torch.equal(torch.cuda.get_rng_state(), outside)
        return [row["loss"] for row in run.history]

    assert losses() == pytest.approx(losses(), rel=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_update_waits_once_by_the_count_of_torch(precision, tmp_path):
    class Count(dk.Callback):
        def after_step(self, run):
            if run.step == 4:
                caught.clear()
                torch.cuda.set_sync_debug_mode("warn")
                run.on_exit(lambda: torch.cuda.set_sync_debug_mode("default"))
            if run.step == 5:
                self.waits = [
                    f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)
                ]

    model = dk.load(
        "sit-nano", tiny_table(2), vae=tiny_vae(), depth=3, width=16, heads=2, patch_size=2
    )
    addons = [dk.Reg(tiny_dino(), head_width=8), "sprint", "contrastive"]
    options = dict(steps=5, addons=addons, precision=precision, clip_norm=1, cache=tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        dk.fit(model, tiny_table(4), callbacks=[count := Count()], **options)
    assert len(count.waits) == 1, count.waits


def test_more_processes_than_gpus_are_refused():
    with pytest.raises(dk.UserError, match="cpu=True"):
        dk.fit(tiny_sit(), tiny_table(4), steps=1, devices=torch.cuda.device_count() + 1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize(
    ("parallel", "replicas"), [("ddp", 2), ("fsdp", 2), ("tensor", 1), ("pipeline", 1)]
)
def test_two_gpus_equal_one_that_accumulates(parallel, replicas, tmp_path):
    options = dict(
        steps=4, batch_size=3, optimizer={"lr": 0.01, "eps": 1e-3}, clip_norm=0.5, tf32=False
    )
    options |= dict(
        ema={"decay": 0.3, "device": "cpu"},
        validation={},
        addons=[] if parallel == "pipeline" else ["sra"],
    )
    one = dk.fit(tiny_sit(), tiny_table(7), accumulate=2 * replicas, **options)
    options |= dict(devices=2, parallel=parallel, accumulate=2, out=tmp_path, resume=True)
    for callbacks in ([Interrupt(2)], []):
        two = dk.fit(tiny_sit(), tiny_table(7), callbacks=callbacks, **options)
    assert_close(two.ema.weights, one.ema.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_full_cache_keeps_the_encoders_off_the_gpu(precision, tmp_path):
    class Where(dk.Callback):
        def after_step(self, run):
            places.append((run.model.vae.device.type, run.model.text_encoder.device.type))

    data, losses = tiny_table(6).add_column("text", list("abcdef")), {}
    for cache, expected in [(None, "cuda"), (tmp_path, "cpu")]:
        model = dk.load("sit-nano", data, vae=tiny_vae(), text_encoder=tiny_text_encoder(), depth=1)
        places = []
        options = dict(
            precision=precision,
            workers=2,
            pin_memory=True,
            validation={"every": 2},
            callbacks=[Where()],
        )
        losses[expected] = [
            row["loss"] for row in dk.fit(model, data, steps=4, cache=cache, **options).history
        ]
        assert places == [(expected, expected)] * 4 and model.vae.device.type == "cpu"
    assert losses["cpu"] == pytest.approx(losses["cuda"], rel=1e-2)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_offloaded_state_and_ema_stay_on_the_cpu_across_a_resume(optimizer, tmp_path):
    if optimizer == "adamw8bit":
        pytest.importorskip("bitsandbytes")
    options = dict(steps=4, ema={"decay": 0.3, "device": "cpu"}, tf32=False)
    saving = {"name": optimizer, "offload": True, "in_backward": True}
    for callbacks in ([Interrupt(2)], []):
        run = dk.fit(
            tiny_sit(width=48),
            tiny_table(4),
            optimizer=saving,
            callbacks=callbacks,
            out=tmp_path,
            resume=True,
            **options,
        )
    state = [
        value
        for each in run.optimizer.state.values()
        for value in each.values()
        if getattr(value, "ndim", 0)
    ]
    assert {tensor.device.type for tensor in [*state, *run.ema.weights.values()]} == {"cpu"}
    assert run.model.device.type == "cuda" and run.timing[-1]["peak_memory_gb"] > 0
    plain = dk.fit(tiny_sit(width=48), tiny_table(4), optimizer=optimizer, **options)
    assert_close(
        run.model.denoiser.state_dict(), plain.model.denoiser.state_dict(), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("attention", ["flash", "efficient", "math"])
def test_compiled_blocks_on_a_bf16_base_train_with_each_attention_kernel(attention):
    def losses(**options):
        model = dk.load(tiny_sit(width=32), lora={"rank": 2}, dtype="bf16")
        return [
            row["loss"]
            for row in dk.fit(model, tiny_table(4), steps=3, addons=["tread"], **options).history
        ]

    assert losses(attention=attention, compile=True, gradient_checkpointing=True) == pytest.approx(
        losses(), rel=0.02
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_addons_on_an_fp8_base_train_as_on_the_cpu(family):
    def losses(cpu):
        model = dk.load(tiny_model(family), lora={"rank": 2}, dtype="fp8")
        addons = [
            "tread",
            "sra",
            "layersync",
            "dispersive",
            "contrastive",
            dk.Repa(tiny_dino(), head_width=8),
        ]
        run = dk.fit(
            model, tiny_clips(4, 16), steps=2, addons=addons, gradient_checkpointing=True, cpu=cpu
        )
        assert run.sample({"num_inference_steps": 2, "sampler": "sde"})
        return [row["loss/denoise"] for row in run.history]

    assert losses(cpu=False) == pytest.approx(losses(cpu=True), rel=0.05)


def test_a_lora_trains_on_an_nf4_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_pipeline("flux").save_pretrained(tmp_path / "flux")
    model = dk.load(tmp_path / "flux", lora={"rank": 2}, dtype="bf16", quantize="nf4", block_swap=2)
    beside = []

    def look(*_):
        beside.append(any(p.is_cuda for p in model.denoiser.parameters()))

    model.vae.module.encoder.register_forward_pre_hook(look)
    assert torch.uint8 in {p.dtype for p in model.denoiser.parameters()}
    options = {"optimizer": {"lr": 0.01}, "cache": tmp_path / "cache", "out": tmp_path / "run"}
    run = dk.fit(model, tiny_clips(4, 16), steps=2, **options)
    assert set(beside) == {False}  # the base left the card while the cache filled
    assert dk.load(run.out).to("cuda").sample(prompt := {"num_inference_steps": 2}) == run.sample(
        prompt
    )
