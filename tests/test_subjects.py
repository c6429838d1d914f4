"""A LoRA on CLIP, class pictures and zero terminal SNR, against peft and the stock pipelines."""

import logging
import re

import diffusers
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.config import fit_config, read_config
from diffusion_kit.convert import converted
from diffusion_kit.models.adapters.text_lora import COMPONENTS, text_layer, text_lora_of
from diffusion_kit.models.checkpoints.converting import opened_to_rename
from diffusion_kit.testing import Interrupt, assert_same, tiny_sit
from diffusion_kit.tiny_pipelines import tiny_clips, tiny_pipeline
from diffusion_kit.train.checkpoint.resolved import flat

sweep = pytest.mark.sweep
NAMES = ["sdxl", *(pytest.param(name, marks=sweep) for name in ("sd", "sd3", "flux"))]
LORA = {"rank": 2, "alpha": 1, "text_encoder": {"rank": 3, "alpha": 6}}
OPTIONS = {"batch_size": 2, "optimizer": {"lr": 0.01}, "workers": 0, "progress": False}
PROMPT = {"prompt": "fox", "height": 16, "width": 16, "num_inference_steps": 2}
DATA = tiny_clips(4, size=16)
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Gives the folder of a tiny pipeline."""
    root = tmp_path_factory.mktemp("bases")

    def stored(name):
        if not (root / name).exists():
            tiny_pipeline(name).save_pretrained(root / name)
        return root / name

    return stored


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, p in model.denoiser.named_parameters():
        if ".lora_B." in name or name.endswith(".lora_up"):
            p.data.normal_(std=0.1, generator=generator)
    return model


def trainable(model):
    return {name: p.data for name, p in model.denoiser.named_parameters() if p.requires_grad}


@torch.no_grad()
def text_of(model):
    return model.condition(["a fox"], [None])


def drawn(model):
    return model.sample(PROMPT, output="tensor")


def stock(folder):
    index = diffusers.DiffusionPipeline.load_config(folder)
    absent = {key: None for key, value in index.items() if value == [None, None]}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def write_pictures(folder, count, level):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.new("RGB", (16, 16), (level + number,) * 3).save(folder / f"{number}.png")


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_as_a_peft_loop_does_and_ignores_a_full_cache(name, base, tmp_path):
    steps = []

    class Watch(dk.Addon):
        def before_forward(self, model, step):
            steps.append(step.copy(condition=None))

    # The same adapters, put on the stock encoders by peft.
    model = dk.load(base(name), lora=LORA)
    by_hand = dk.load(base(name), lora={"rank": 2, "alpha": 1})
    plain = dict(by_hand.denoiser.named_parameters())
    for key, weight in trainable(model).items():
        if key in plain:
            plain[key].data.copy_(weight)
    adapters = text_lora_of(model.denoiser).adapters
    for encoder in {key[:3] for key in adapters}:
        targets = [key[4:] for key in adapters if key.startswith(encoder)]
        config = LoraConfig(r=3, lora_alpha=6, target_modules=targets)
        inject_adapter_in_model(config, getattr(by_hand.pipeline, COMPONENTS[encoder]))
    theirs = {}
    for key, adapter in adapters.items():
        layer = text_layer(by_hand.pipeline, key)
        layer.lora_A.default.weight.data.copy_(adapter.lora_down)
        theirs[f"text_encoder.{key}.lora_down"] = layer.lora_A.default.weight
        theirs[f"text_encoder.{key}.lora_up"] = layer.lora_B.default.weight

    dk.Cache(tmp_path).fill(dk.load(base(name)), DATA)
    optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": 0, "rules": [["text_encoder", 3.0]]}
    options = OPTIONS | {"optimizer": optimizer, "clip_norm": None, "schedule": "constant"}
    run = dk.fit(model, DATA, steps=3, addons=[Watch()], cache=tmp_path, **options)
    assert run.encoded["latents"]["reused"] and not any(run.encoded["text"].values())

    own = {key: p for key, p in plain.items() if p.requires_grad}
    groups = [{"params": list(own.values())}, {"params": list(theirs.values()), "lr": 3.0}]
    sgd = torch.optim.SGD(groups, lr=0.1)
    for step in steps:
        step.condition = by_hand.encode_text(
            by_hand.pipeline,
            step.batch.captions,
            device=by_hand.device,
            max_sequence_length=by_hand.max_length,
        )
        (by_hand.forward(step) - step.target).square().mean().backward()
        sgd.step()
        sgd.zero_grad()
    assert all(adapter.lora_up.any() for adapter in adapters.values())
    assert_close(
        trainable(model), {k: p.data for k, p in (own | theirs).items()}, rtol=1e-3, atol=1e-7
    )


@pytest.mark.parametrize("format", [None, "comfyui", pytest.param("merged", marks=sweep)])
@pytest.mark.parametrize("name", NAMES)
def test_the_stock_pipeline_and_lora_init_read_each_export(name, format, base, tmp_path):
    # diffusers splits Flux's joined layers by their released width.
    targets = {"targets": "to_out"} if name == "flux" else {}
    model = randomized(dk.load(base(name), lora=LORA | targets))
    expected = text_of(model)
    path = model.save(tmp_path / ("a.safetensors" if format == "comfyui" else "a"), format)

    pipeline = stock(path if format == "merged" else base(name))
    if format != "merged":
        with pytest.raises(AssertionError):
            assert_close(text_of(dk.load(pipeline)), expected, rtol=0, atol=1e-3)
        pipeline.load_lora_weights(path)
    assert_close(text_of(dk.load(pipeline)), expected)
    assert_close(text_of(model), expected, **EXACT)

    again = dk.load(path) if format == "merged" else dk.load(base(name), lora={"init": path})
    assert_close(drawn(again), drawn(model), rtol=0, atol=1e-4)
    assert_close(text_of(again), expected)
    if format != "merged":
        assert trainable(again).keys() == trainable(model).keys()
    if format == "comfyui":
        first = {"sd": "lora_te_", "sd3": "text_encoder."}.get(name, "lora_te1_")
        keys = [key for key in load_file(path) if key.startswith(("lora_te", "text_encoder"))]
        assert any(key.startswith(first) for key in keys)
        assert all(re.search(r"text_model[._]encoder[._]layers", key) for key in keys)


def test_converting_without_the_base_keeps_the_text_adapters(base, tmp_path):
    model = randomized(dk.load(base("sdxl"), lora=LORA))
    hollow = opened_to_rename(str(model.save(tmp_path / "a")), None, False)
    assert hollow.text_encoder is None
    files = [each.save(tmp_path / f"{id(each)}.safetensors", "kohya") for each in (model, hollow)]
    assert_close(*map(load_file, files), **EXACT)


@sweep
def test_a_run_resumes_exactly_and_reopens_with_its_ema(base, tmp_path):
    options = OPTIONS | {"steps": 4, "ema": {"decay": 0.5}, "checkpoint": {"every": 2}}
    whole, resumed = (dk.load(base("sd"), lora=LORA) for _ in range(2))
    validation = {"every": 2, "prompts": [PROMPT]}
    run = dk.fit(whole, DATA, out=tmp_path / "a", validation=validation, **options)

    options["out"] = tmp_path / "b"
    dk.fit(dk.load(base("sd"), lora=LORA), DATA, callbacks=[Interrupt(2)], **options)
    other = dk.load(base("sd"), lora=LORA | {"text_encoder": {"rank": 3, "alpha": 5}})
    with pytest.raises(dk.UserError, match="LoRA's strength"):
        dk.fit(other, DATA, resume=True, **options)
    dk.fit(resumed, DATA, resume=True, **options)
    assert_close(trainable(resumed), trainable(whole), **EXACT)

    with run.ema.applied():
        averaged = text_of(whole)
    assert not torch.equal(averaged["text"], text_of(whole)["text"])
    last = tmp_path / "a/checkpoints/step-000004"
    for folder in (tmp_path / "a", last):
        assert_close(text_of(dk.load(folder)), averaged, **EXACT)
    assert_close(text_of(dk.load(last, ema=False)), text_of(whole), **EXACT)


@sweep
def test_two_ranks_equal_one_that_accumulates(base):
    one, two = (dk.load(base("sdxl"), lora=LORA) for _ in range(2))
    options = OPTIONS | {"steps": 2, "optimizer": {"name": "sgd", "lr": 1.0}}
    dk.fit(one, DATA, accumulate=2, **options)
    dk.fit(two, DATA, devices=2, cpu=True, **options)
    assert_close(trainable(two), trainable(one), rtol=1e-4, atol=1e-7)


@sweep
@pytest.mark.parametrize(
    "loading, fitting",
    [
        ({"dtype": "bf16"}, {"gradient_checkpointing": True}),
        ({"block_swap": 2, "quantize_text": "int8"}, {}),
        ({}, {"addons": [dk.Preservation("fox", "dog")], "gradient_checkpointing": True}),
    ],
)
def test_it_trains_and_reopens_with_other_features(loading, fitting, base, tmp_path):
    model = dk.load(base("flux"), lora=LORA, max_length=8, **loading)
    dk.fit(model, DATA, steps=2, out=tmp_path, **fitting, **OPTIONS)
    assert all(each.lora_up.any() for each in text_lora_of(model.denoiser).adapters.values())
    assert_close(text_of(dk.load(tmp_path)), text_of(model), **EXACT)


@sweep
def test_what_cannot_work_is_refused(base, tmp_path):
    with pytest.raises(dk.UserError, match="is for CLIP"):
        dk.load(tiny_pipeline("wan"), lora=LORA)
    with pytest.raises(dk.UserError, match="no DoRA"):
        dk.load(base("sd"), lora=LORA | {"dora": True})
    with pytest.raises(dk.UserError, match="are quantised"):
        dk.load(base("sd"), lora=LORA, quantize_text="int8").save(tmp_path / "m", "merged")

    model = dk.load(base("sd3"), lora=LORA)
    with pytest.raises(dk.UserError, match="a LoRA on text encoders"):
        dk.fit(model, DATA, steps=1, devices=2, cpu=True, parallel="fsdp", **OPTIONS)
    with pytest.raises(dk.UserError, match="student's text"):
        dk.fit(model, DATA, steps=1, objective="dmd2", **OPTIONS)

    file = model.save(tmp_path / "a") / "pytorch_lora_weights.safetensors"
    with pytest.raises(dk.UserError, match="lacks, such as te2"):
        dk.load(base("flux"), lora={"init": file})
    only_text = {key: value for key, value in load_file(file).items() if key.startswith("text_")}
    save_file(only_text, tmp_path / "text.safetensors")
    with pytest.raises(dk.UserError, match="denoiser too"):
        dk.load(base("sd3"), lora={"init": tmp_path / "text.safetensors"})


def test_class_pictures_give_no_gradient_at_weight_zero(base, tmp_path):
    def trained(weight, level):
        write_pictures(tmp_path / f"{level}/img/2_zed dog", 1, 0)
        write_pictures(tmp_path / f"{level}/reg/1_dog", 2, level)
        model = dk.load(base("sd"), lora={"rank": 1})
        options = OPTIONS | {"batch_size": 4, "objective": {"prior_loss_weight": weight}}
        dk.fit(model, tmp_path / str(level), steps=1, **options)
        return trainable(model)

    assert_close(trained(0, 50), trained(0, 200), **EXACT)
    with pytest.raises(AssertionError):
        assert_close(trained(0.5, 50), trained(0.5, 200))


@sweep
@pytest.mark.parametrize("share", [None, 0.5])
def test_class_pictures_that_swamp_the_subject_are_named(
    share, base, tmp_path, caplog, monkeypatch
):
    write_pictures(tmp_path / "zed", 2, 0)
    write_pictures(tmp_path / "dogs", 18, 100)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("diffusion_kit"), "propagate", True)
    data = [
        dk.source("zed", default_caption="zed"),
        dk.source("dogs", default_caption="dog", share=share),
    ]
    objective = {"class_pictures": "dogs", "prior_loss_weight": 0.5}
    dk.fit(
        dk.load(base("sd"), lora={"rank": 1}),
        data,
        steps=1,
        objective=objective,
        out="run",
        **OPTIONS,
    )
    assert ("are 90% of an epoch" in caplog.text) == (share is None)


@pytest.mark.parametrize("lora", [{"rank": 1}, pytest.param(None, marks=sweep)])
@pytest.mark.parametrize("name", ["sd", pytest.param("sdxl", marks=sweep)])
def test_the_stock_pipeline_samples_zero_terminal_snr_as_we_do(name, lora, base, tmp_path):
    with pytest.raises(dk.UserError, match="epsilon"):
        dk.load(base(name), zero_terminal_snr=True)
    model = dk.load(base(name), lora=lora, prediction="v", zero_terminal_snr=True)
    dk.fit(model, DATA, steps=1, out=tmp_path, objective={"min_snr": 5}, **OPTIONS)

    final = tmp_path / "final"
    if lora:  # by the code on its card
        blocks = re.findall(r"```python\n(.*?)```", (final / "README.md").read_text(), re.S)
        (code,) = [block for block in blocks if "load_lora_weights" in block]
        scope = {}
        code = code.replace('"path/to/base"', repr(str(base(name))))
        exec(code.replace('name = "."', f"name = {str(final)!r}"), scope)
        pipeline = scope["pipeline"]
    else:
        pipeline = stock(final)
    generator = torch.Generator().manual_seed(0)
    theirs = pipeline(**PROMPT, generator=generator, output_type="pt").images * 2 - 1
    assert pipeline.scheduler.timesteps[0] == 999 and pipeline.scheduler.alphas_cumprod[-1] < 1e-7

    reopened = [dk.load(tmp_path), *([dk.load(base(name), lora={"init": final})] if lora else [])]
    for each in [model, *reopened]:
        assert_close(drawn(each).clamp(-1, 1), theirs, rtol=0, atol=1e-4)


@sweep
def test_a_training_file_of_kohya_converts_and_trains(base, tmp_path, monkeypatch):
    write_pictures(tmp_path / "img/2_zed dog", 2, 0)
    write_pictures(tmp_path / "reg/1_dog", 20, 100)
    (tmp_path / "kohya.toml").write_text(f"""
        [model]
        pretrained_model_name_or_path = "{base("sdxl").as_posix()}"
        v_parameterization = true
        zero_terminal_snr = true
        [training]
        train_data_dir = "img"
        reg_data_dir = "reg"
        resolution = "16,16"
        prior_loss_weight = 0.5
        network_module = "networks.lora"
        unet_lr = 1e-3
        text_encoder_lr = [1e-4, 1e-5]
        train_batch_size = 4
        max_train_epochs = 1
    """)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(converted(tmp_path / "kohya.toml"))
    run = fit_config(read_config(tmp_path / "run.yaml", ["progress=false", "workers=0"]))
    assert [group["lr"] for group in run.optimizer.param_groups] == [1e-4, 1e-5, 1e-3]
    assert run.samples == 8 and run.settings.objective.prior_loss_weight == 0.5


def masked_rows(levels):
    """A picture for each level, whose mask has that level on its left quarter."""
    rows = []
    for number, level in enumerate(levels):
        mask = Image.new("L", (8, 8))
        mask.paste(level, (0, 0, 2, 8))
        rows.append({"image": Image.new("RGB", (8, 8), (40 * number,) * 3), "mask": mask})
    return rows


def test_a_run_may_begin_with_samples_that_do_not_count():
    options = OPTIONS | {"batch_size": 1, "steps": 2}
    first_losses = []
    for levels in ([0, 255], [255, 0]):
        run = dk.fit(tiny_sit(classes=0, channels=3), masked_rows(levels), **options)
        first_losses.append(run.history[0]["loss"])
    assert min(first_losses) == 0

    for steps in (2, 10**6):
        with pytest.raises(dk.UserError, match=r"gets a gradient.*masks"):
            model = tiny_sit(classes=0, channels=3)
            dk.fit(model, masked_rows([0, 0]), **options | {"steps": steps})
    for levels in ([0, 255], [255, 0]):  # a fresh SiT passes no gradient to a LoRA
        with pytest.raises(dk.UserError, match="gets a gradient"):
            model = dk.load("sit-nano", masked_rows(levels), lora={"rank": 2}, depth=1)
            dk.fit(model, masked_rows(levels), **options)


class Halved(dk.Denoise):
    def __init__(self):
        super().__init__(loss="l1")

    def sample_weights(self, model, step):
        return 0.5


@pytest.mark.parametrize("kind", [dk.Denoise, Halved])
def test_a_run_with_masks_resumes_with_the_loss_that_it_began_with(
    kind, tmp_path, monkeypatch, caplog
):
    def fit(**options):
        model = tiny_sit(classes=0, channels=3)
        options = {"objective": kind(), "steps": 3} | options
        return dk.fit(model, masked_rows([255, 255]), **OPTIONS | options)

    def stopped(out, step):
        return fit(out=tmp_path / out, resume=True, callbacks=[Interrupt(step)])

    def without_the_key(facts):
        return {key: value for key, value in flat(facts).items() if "normalize_mask" not in key}

    with monkeypatch.context() as before_the_key:
        before_the_key.setattr(dk.Denoise, "normalize_mask", False)
        before_the_key.setattr("diffusion_kit.train.checkpoint.identity.flat", without_the_key)
        by_area = fit()
        stopped("old", 1)
        stopped("overruled", 1)
    stopped("old", 2)
    assert_same(fit(out=tmp_path / "old", resume=True), by_area)

    assert "whole area" not in caplog.text
    if kind is dk.Denoise:
        fit(out=tmp_path / "overruled", resume=True, objective=kind(normalize_mask=True))
        assert "whole area" in caplog.text

    stopped("new", 1)
    assert_same(fit(out=tmp_path / "new", resume=True), fit())
