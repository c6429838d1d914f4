"""Pipelines with no adapter of their own, through the general one.

CI takes a handful. `make survey` takes them all, and compares the results with nbs/pipelines.qmd.
"""

import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.pipelines.pipeline_utils import DeprecatedPipelineMixin
from other_pipelines import BUILDERS, build, cogvideox
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.core.errors import UserError
from diffusion_kit.models.detect import FAMILY_OF_PIPELINE
from diffusion_kit.models.general.proof import checked_part
from diffusion_kit.tiny_pipelines import randomize_lora, tiny_clips, tiny_pipeline

PAGE = Path(__file__).parents[1] / "nbs" / "pipelines.qmd"
IN_CI = ("Sana", "PixArtSigma", "Mochi", "CogView4", "LatentConsistencyModel")
NEED_FTFY = ("Helios", "PRX", "SkyReelsV2", "SkyReelsV2DiffusionForcing")


def table(heading):
    """The rows of the page's table under `heading`, by the name of each pipeline."""
    section = PAGE.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:3] == "| `"]
    return {name: rest for names, *rest in rows for name in re.findall(r"`(\w+)`", names)}


def cases(names):
    marks = {name: () if name in IN_CI else pytest.mark.sweep for name in names}
    return [pytest.param(name, marks=marks[name]) for name in names]


def built(name):
    if name in NEED_FTFY:
        pytest.importorskip("ftfy", reason="`make survey` installs it")
    return build(name)


def small(model):
    """A prompt at a size that the proof at load did not try."""
    prompt = {"prompt": "a big cat", "num_inference_steps": 3, "seed": 5}
    prompt |= {"height": 2 * model.size_multiple, "width": 3 * model.size_multiple}
    if model.frame_multiple:
        prompt["num_frames"] = 1 + 3 * model.frame_multiple
    return prompt


def data_for(model):
    frames = 1 + model.frame_multiple if model.frame_multiple else None
    return tiny_clips(4, 2 * model.size_multiple, frames)


def decoder_input(vae, call):
    """What `call` gives the decoder of `vae`, which does not run."""

    class Seen(BaseException):
        pass

    def decode(latents, *args, **kwargs):
        raise Seen(latents)

    vae.decode = decode
    try:
        with pytest.raises(Seen) as seen:
            call()
    finally:
        del vae.decode
    return seen.value.args[0]


def stock_latents(pipeline, model, prompt, scale):
    """The stock pipeline's sample from our noise, with no stand-in for any network."""
    accepted = inspect.signature(pipeline.__call__).parameters
    options = {key: prompt[key] for key in ("prompt", "height", "width", "num_inference_steps")}
    wishes = {"use_resolution_binning": False, "enable_prompt_rewrite": False}
    wishes |= dict.fromkeys(["guidance_scale", "distilled_guidance_scale"], scale)
    wishes |= dict.fromkeys(["num_frames", "frames"], prompt.get("num_frames"))
    # We guide plainly, against the empty caption.
    wishes |= {"negative_prompt": "", "cfg_normalization": False, "enable_cfg_renorm": False}
    options |= {key: value for key, value in wishes.items() if key in accepted}
    if getattr(pipeline, "guider", None):
        pipeline.guider = diffusers.ClassifierFreeGuidance(scale)
    if type(pipeline).__name__ == "HiDreamImagePipeline":  # which keeps to this area
        area = prompt["height"] * prompt["width"]
        pipeline.default_sample_size = (area**0.5 + 0.01) / pipeline.vae_scale_factor

    # Pipelines draw their noise in various orders, so the first draw is replaced by ours.
    frames = [1 + 3] if model.frame_multiple else []
    sides = [prompt[side] // model.vae.scale for side in ("height", "width")]
    shape = (model.vae.channels, *frames, *sides)
    generator = torch.Generator().manual_seed(prompt["seed"])
    noise = model.layout(shape).pack(torch.randn(shape, generator=generator))
    generator.manual_seed(prompt["seed"])
    prepare = pipeline.prepare_latents

    def prepare_latents(*args, **kwargs):
        result = prepare(*args, **kwargs)
        start = noise * getattr(pipeline.scheduler, "init_noise_sigma", 1)
        return start if torch.is_tensor(result) else (start, *result[1:])

    pipeline.prepare_latents = prepare_latents
    try:
        return decoder_input(pipeline.vae, lambda: pipeline(**options, generator=[generator]))
    finally:
        del pipeline.prepare_latents


def assert_samples_as_stock(model, pipeline, scale):
    prompt = small(model) | {"guidance_scale": scale}
    theirs = stock_latents(pipeline, model, prompt, scale)
    ours = decoder_input(model.vae.module, lambda: model.sample(prompt))
    other = decoder_input(model.vae.module, lambda: model.sample(prompt | {"prompt": "snow"}))
    tolerance = 1e-5 * theirs.norm()
    assert (ours - theirs).norm() < tolerance
    assert (other - theirs).norm() > 10 * tolerance  # or the match would prove little


def weights(model):
    return {name: p.detach().clone() for name, p in model.denoiser.named_parameters()}


def moved(model, before):
    return {name for name, p in weights(model).items() if not torch.equal(p, before[name])}


# Their own guidance is not the plain one: Lumina guides three channels, and Nucleus rescales.
OWN_GUIDANCE = ("Lumina", "NucleusMoEImage")


@pytest.mark.parametrize("name", cases(table("Pipelines that train")))
def test_trains(name, tmp_path):
    pipeline = built(name)
    model = dk.load(pipeline)
    _, batches, addons = table("Pipelines that train")[name]
    assert batches == ("one at a time" if model.axes is None else "together")
    assert addons == ("all" if model.routable else "no routing" if model.has_tokens else "none")

    assert_samples_as_stock(model, pipeline, 0.0 if name == "Krea2" else 1.0)
    if name not in OWN_GUIDANCE:
        assert_samples_as_stock(model, pipeline, 2.5)

    # A batch, with a time and a caption for each sample, is its samples one by one.
    rows = data_for(model)
    x = model.encode(torch.stack([row.get("image", row.get("video")) for row in rows[:2]]))
    t = torch.tensor([0.3, 0.8])
    condition = model.condition(["a fox", ""], [None, None])
    with torch.no_grad():
        singles = [model.predict(x[[n]], t[[n]], [condition[n]]) for n in range(2)]
        assert_close(model.predict(x, t, condition), torch.cat(singles), atol=1e-4, rtol=1e-4)

    # A full fine-tune, through the cache, opens in diffusers as the model that was trained.
    before = weights(model)
    dk.fit(model, rows, steps=2, batch_size=2, out=tmp_path / "full", cache=tmp_path / "cache")
    assert len(moved(model, before)) > 0.7 * len(before)
    final = tmp_path / "full" / "final"
    stock = type(pipeline).from_pretrained(final, **absent(pipeline))
    stock.set_progress_bar_config(disable=True)
    assert_samples_as_stock(model, stock, 0.0 if name == "Krea2" else 1.0)

    # A LoRA on that folder moves only itself, and its export opens.
    model = dk.load(final, lora={"rank": 2})
    before = weights(model)
    dk.fit(model, rows, steps=2, batch_size=2, out=tmp_path / "lora")
    assert moved(model, before) and all("lora_" in name for name in moved(model, before))
    reopened = dk.load(tmp_path / "lora" / "final")
    assert_close(*[each.sample(small(model), output="tensor") for each in (model, reopened)])


def absent(pipeline):
    return {name: None for name, part in pipeline.components.items() if part is None}


@pytest.mark.parametrize("name", cases(table("Pipelines that are refused")))
def test_is_refused(name):
    [words] = table("Pipelines that are refused")[name][-1:]
    with pytest.raises(UserError, match=re.escape(words.strip('"'))):
        if name in BUILDERS:
            dk.load(built(name))
        else:  # its class alone decides
            kind = getattr(diffusers, f"{name}Pipeline")
            checked_part(kind, inspect.signature(kind).parameters)


# By their names, these need a picture, vary another pipeline's sampling, or draw no pictures.
OTHER_KINDS = (
    "2Img|Inpaint|Control|ImageTo|2Video|VideoTo|I2V|I2I|Edit|Fill|Upscal|SuperRes|Refine|Pix2Pix"
    "|Adapter|Kontext|KV|Layered|Animate$|VACE|Transfer|Framepack|InContext|HDR|DFR|WM|Cloze"
    "|PAG|Prior|Modular|Flax|Onnx|Audio|AceStep|ShapE|LLaDA|Gemma"
)


@pytest.mark.sweep
def test_the_page_lists_every_pipeline_that_draws_from_text():
    headings = ("Pipelines that train", "Pipelines that are refused", "Pipelines not built")
    listed = {name for heading in headings for name in table(heading)}
    found = set()
    for name in dir(diffusers):
        short = name.removesuffix("Pipeline")
        if short == name or name in FAMILY_OF_PIPELINE:
            continue
        if re.search(OTHER_KINDS, short) and short != "EasyAnimate":
            continue
        kind = getattr(diffusers, name)
        is_old = issubclass(kind, DeprecatedPipelineMixin) or "deprecated" in kind.__module__
        if not is_old and "prompt" in inspect.signature(kind.__call__).parameters:
            found.add(short)
    assert found == listed


def test_a_pipeline_that_needs_a_picture_is_refused():
    pipeline = diffusers.FluxImg2ImgPipeline(**tiny_pipeline("flux").components)
    with pytest.raises(UserError, match="need a picture as input"):
        dk.load(pipeline)


@pytest.mark.sweep
def test_frames_that_the_pipeline_drops_are_refused():
    pipeline = diffusers.CogVideoXPipeline(**cogvideox(patch_size_t=2))
    with pytest.raises(UserError, match="general one cannot train it"):
        dk.load(pipeline)


def test_a_scheduler_that_steps_against_its_config_is_refused():
    class Contrary(diffusers.FlowMatchEulerDiscreteScheduler):
        def step(self, model_output, timestep, sample, return_dict=True):
            return super().step(-model_output, timestep, sample, return_dict=return_dict)

    pipeline = build("Chroma")
    pipeline.scheduler = Contrary()
    with pytest.raises(UserError, match="given a flow's target, its scheduler's step differs"):
        dk.load(pipeline)


@pytest.mark.parametrize("name", ["Sana", pytest.param("Lumina", marks=pytest.mark.sweep)])
def test_routing_is_refused_where_blocks_know_positions(name):
    model = dk.load(build(name))
    with pytest.raises(UserError, match="depend on where each token lies"):
        dk.fit(model, data_for(model), steps=1, batch_size=2, addons=[dk.Tread()])


def test_tread_routes_where_that_is_proved():
    model = dk.load(build("PixArtSigma"))
    seen = []
    model.blocks[1].attn1.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    dk.fit(model, data_for(model), steps=1, batch_size=2, addons=[dk.Tread(0.5)])
    assert seen[0] == (2, 8, 16)  # of 16 tokens


@pytest.mark.sweep
def test_add_ons_are_refused_where_tokens_are_not_proved():
    model = dk.load(build("Chroma"))
    with pytest.raises(UserError, match="has none that we know of"):
        dk.fit(model, data_for(model), steps=1, batch_size=2, addons=[dk.Dispersive()])


@pytest.mark.sweep
def test_a_half_model_is_proved_and_trains(tmp_path):
    build("Sana").save_pretrained(tmp_path / "base")
    exact = dk.load(tmp_path / "base")
    model = dk.load(tmp_path / "base", dtype="bf16", lora={"rank": 2})
    assert model.axes == exact.axes and model.has_tokens
    assert_close(*[m.sample(small(m), output="tensor") for m in (model, exact)], atol=0.1, rtol=0)
    before = weights(model)
    cache = {"path": tmp_path / "cache", "dtype": "bf16"}
    dk.fit(model, data_for(model), steps=2, batch_size=2, cache=cache)
    assert moved(model, before)


@pytest.mark.sweep
def test_a_lora_opens_in_the_stock_pipeline(tmp_path):
    model = randomize_lora(dk.load(build("Sana"), lora={"rank": 2}))
    model.save(tmp_path / "lora")
    stock = build("Sana")
    stock.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert_samples_as_stock(model, stock, 1.0)


@pytest.mark.sweep
def test_two_processes_and_a_resumed_run_equal_one_run(tmp_path, quick_ranks):
    build("PixArtSigma").save_pretrained(tmp_path / "base")

    def trained(out, **options):
        model = dk.load(tmp_path / "base")
        validation = {"prompts": [small(model)], "every": 2}
        settings = {"steps": 4, "batch_size": 2, "validation": validation, "optimizer": "muon"}
        dk.fit(model, data_for(model), out=tmp_path / out, **settings | options)
        return weights(dk.load(tmp_path / out / "final"))

    whole = trained("whole", accumulate=2, checkpoint={"every": 2})
    halfway = tmp_path / "whole" / "checkpoints" / "step-000002"
    assert_close(trained("resumed", accumulate=2, resume_from=halfway), whole, atol=0, rtol=0)
    assert_close(trained("two", devices=2), whole, atol=1e-4, rtol=0)
    assert any((tmp_path / "whole").rglob("*.png"))
