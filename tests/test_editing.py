"""Editing models train on their references, with add-ons and through the cache."""

import json
import tarfile
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.config import fit_config, read_config
from diffusion_kit.core.errors import UserError
from diffusion_kit.core.hooks import take, tap
from diffusion_kit.core.seeds import generator_for
from diffusion_kit.core.types import reference_role
from diffusion_kit.tiny_pipelines import EDITORS, tiny_model, tiny_pipeline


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


def numbered(number, place, size):
    """A picture whose green is its number and blue its place. Red rises from left to right."""
    levels = np.zeros((*size, 3), np.uint8)
    levels[..., 0] = np.linspace(0, 255, size[1])
    levels[..., 1:] = 20 * number, 20 * place
    return Image.fromarray(levels)


def reference_sizes(number):
    """The first lines up with its picture of 16x40. Some pictures have a second, or a third."""
    return [(32, 80), (40, 10) if number < 4 else (10, 40), (20, 20)][: 1 + number % 3]


def write_pairs(folder, layout, most=3):
    """Write eight pictures with their references, and give the arguments of `source`."""
    rows = []
    for number in range(8):
        names = [f"pictures/{number}.png"]
        sizes = reference_sizes(number)[:most]
        for place in range(len(sizes)):
            spellings = {
                "folders": f"references{place}/{number}.png",
                "numbered": f"references/{number}_{[0, 2, 10][place]}.png",
            }
            beside = f"pictures/{number}.{reference_role(place)}.png"
            names.append(spellings.get(layout, beside))
        for place, (name, size) in enumerate(zip(names, [(16, 40), *sizes], strict=True)):
            (folder / name).parent.mkdir(exist_ok=True)
            numbered(number, place, size).save(folder / name)
        (folder / f"pictures/{number}.txt").write_text("a fox")
        controls = {f"control_path_{place}": name for place, name in enumerate(names[1:])}
        rows.append({"image_path": names[0], "caption": "a fox", **controls})

    if layout == "jsonl":
        (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return {"path": folder / "pairs.jsonl"}
    if layout in ("shard", "stream"):
        with tarfile.open(folder / "pairs.tar", "w") as shard:
            for path in sorted(folder.glob("pictures/*")):
                shard.add(path, path.name)
        return {"path": folder / "pairs.tar", "stream": layout == "stream"}
    columns = {
        "folders": {reference_role(place): f"../references{place}" for place in range(most)},
        "numbered": {"reference": "../references"},
    }
    return {"path": folder / "pictures", "columns": columns.get(layout)}


def level(pixels, channel):
    return round((pixels[channel].mean().item() + 1) * 127.5 / 20)


@pytest.mark.parametrize("layout", ["folders", "numbered", "beside", "jsonl", "shard", "stream"])
def test_a_pair_stays_matched_through_shuffling_cropping_and_flipping(layout, tmp_path):
    data = dk.source(**write_pairs(tmp_path, layout), resolution=(16, 16), crop="random", flip=True)
    seen = set()
    for batch in islice(dk.batches(data, batch_size=2), 24):
        for row, pixels in enumerate(batch.pixels):
            number = level(pixels, 1)
            references = [batch.paired[role][row] for role in batch.reference_roles]
            assert len(references) == len(reference_sizes(number))
            assert_close(references[0][0], pixels[0], atol=0.05, rtol=0)  # the same crop

            flipped = bool(pixels[0, 0, 0] > pixels[0, 0, -1])
            for place, reference in enumerate(references, 1):
                assert (level(reference, 1), level(reference, 2)) == (number, place)
                assert bool(reference[0, 0, 0] > reference[0, 0, -1]) == flipped
            if len(references) > 1:
                assert references[1].shape[1:] == ((32, 8) if number < 4 else (8, 32))
            seen.add((number, flipped))
    assert {number for number, _ in seen} == set(range(8)) and len(seen) > 8


@each_editor("qwen_image_edit_plus")
def test_the_cache_gives_each_sample_its_own_references_and_text(name, tmp_path):
    model = tiny_model(name)
    pairs = write_pairs(tmp_path, "numbered", model.most_references)
    data = dk.source(**pairs, resolution=(16, 16), flip=True)[:4]
    objective = dk.Denoise(condition_dropout=0.5)

    def steps(batches):
        for number, batch in enumerate(islice(batches, 6)):
            with model.text_encoder.reusing(batch.texts):
                yield objective.prepare(model, batch, generator_for("step", number))

    plain = list(steps(dk.batches(data, 2, model=model)))
    dk.batches(data, 2, model=model, cache=tmp_path / "cache")  # which fills it

    def refuse(*_):
        raise AssertionError("An encoder ran, though the cache was full.")

    for encoder in (model.vae, model.text_encoder):
        for module in encoder.module.modules():
            module.register_forward_pre_hook(refuse)
    cached = steps(dk.batches(data, 2, model=model, cache=tmp_path / "cache"))
    for ours, theirs in zip(cached, plain, strict=True):
        assert_close(ours.references.latents, theirs.references.latents, atol=1e-5, rtol=1e-4)
        assert_close(ours.condition, theirs.condition, atol=1e-5, rtol=1e-4)


@each_editor("flux_kontext")
def test_the_recipe_trains_with_tread_validates_and_exports(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model(name)
    write_pairs(tmp_path, "numbered", min(2, model.most_references))
    overrides = ["data.0.resolution=[16, 16]", "data.0.holdout=0.3", "steps=2", "out=run"]
    overrides += ["optimizer.lr=0.1", "cpu=true", "progress=false", "addons=[{name: tread}]"]
    prompt = {"references": "references/0_0.png", "num_inference_steps": 2}
    overrides += [f"validation.prompts=[{json.dumps(prompt)}]"]
    config = read_config(Path("flux2_edit" if name == "flux2" else name), overrides)
    config["model"]["name"] = tiny_pipeline(name)
    if not model.text_sees_references:  # Qwen's processor opens only with torchvision
        config["model"]["name"].save_pretrained("tiny")
        config["model"]["name"] = "tiny"
    run = fit_config(config)

    assert type(run.model) is type(model) and "held_out_loss" in run.history[-1]
    assert all(p.any() for key, p in run.model.denoiser.named_parameters() if "to_v.lora_B" in key)
    assert run.encoded["paired.reference"]["encoded"] and Path("run/samples.png").exists()
    if not model.text_sees_references:
        assert dk.load("run").sample(prompt) == run.sample(prompt)


def test_references_that_a_model_cannot_use_are_refused(tmp_path):
    pairs = write_pairs(tmp_path, "folders")
    data = dk.source(**pairs, resolution=(16, 16))
    with pytest.raises(UserError, match="up to 3 references for a picture, and this model reads 1"):
        dk.fit(tiny_model("flux_kontext"), data, steps=1)
    with pytest.raises(UserError, match="reference pictures, which this model does not read"):
        dk.fit(tiny_model("flux"), data, steps=1)
    with pytest.raises(UserError, match="has no reference pictures"):
        dk.fit(tiny_model("qwen_image_edit"), dk.source(pairs["path"]), steps=1)

    (tmp_path / "references1/2.png").unlink()  # the third must not move up in silence
    with pytest.raises(UserError, match=r"2\.png: its reference_2: it is missing"):
        dk.source(**pairs)
