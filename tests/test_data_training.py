"""Folders as people have them, all the way through `fit`."""

import json
from io import BytesIO

import brotli
import numpy as np
import pillow_jxl  # noqa: F401  (lets Pillow write the test files)
import pytest
import torch
from diffusers import AutoencoderKL
from matplotlib.cbook import get_sample_data
from PIL import ExifTags, Image
from torch import nn

import diffusion_kit as dk
from diffusion_kit.testing import tiny_vae, tiny_video


class Seen(dk.Addon):
    """Keeps each sample's clean input and pairs, by its file's name."""

    def setup(self, model):
        self.clean, self.paired = {}, {}

    def before_forward(self, model, step):
        for place, key in enumerate(step.batch.keys):
            name = key.rpartition("/")[2]
            self.clean[name] = step.clean[place].cpu()
            self.paired[name] = {
                role: pixels[place].shape for role, pixels in step.batch.paired.items()
            }


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, x, t, condition):
        return self.factor * x


def seen(model, data, **options):
    dk.fit(model, data, epochs=1, addons=[watcher := Seen()], progress=False, **options)
    return watcher


def test_every_ordinary_picture_arrives_upright_and_in_its_colours(tmp_path):
    upright = Image.new("RGB", (16, 32), "white")
    upright.paste((100, 100, 100), (0, 0, 16, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    clear = Image.new("RGBA", (16, 32), (255, 0, 0, 0))
    clear.paste((100, 100, 100, 255), (0, 0, 16, 16))
    for name in [
        "turned.JPG",
        "turned.png",
        "turned.webp",
        "turned.avif",
        "turned.tiff",
        "turned.jxl",
    ]:
        upright.rotate(90, expand=True).save(tmp_path / name, quality=98, exif=exif.tobytes())
    for name, image in {
        "clear [v1.2].PNG": clear,
        "grey.bmp": upright.convert("L"),
        "palette.gif": upright.quantize(),
        "deep.png": Image.fromarray(np.array(upright.convert("L"), np.uint16) * 257),
        "print.jpeg": upright.convert("CMYK"),
        "misnamed.jpg": upright,
    }.items():
        image.save(tmp_path / name, "png" if name == "misnamed.jpg" else None)
    for litter in ["._turned.png", ".DS_Store", "Thumbs.db"]:
        (tmp_path / litter).write_bytes(b"\0\1")

    clean = seen(Scaled(), tmp_path).clean
    assert len(clean) == 12
    for name, pixels in clean.items():
        assert pixels.shape == (3, 32, 16), name
        assert ((pixels[:, [4, 28], 8] + 1) * 127.5 - torch.tensor([100, 255])).abs().max() < 4, (
            name
        )


@pytest.mark.parametrize("kind", ["png", "webp", "avif", "jxl", "gif", "tiff", "bmp"])
def test_half_a_file_is_named_before_step_one(kind, tmp_path):
    Image.effect_noise((64, 64), 60).convert("RGB").save(path := tmp_path / f"half.{kind}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(dk.UserError, match=f"half.{kind}: "):
        dk.source(tmp_path)


def test_pictures_and_masked_clips_mix(tmp_path):
    for folder in ["clips", "stills"]:
        (tmp_path / folder).mkdir()
    for frames in (8, 9, 16, 17):
        (tmp_path / f"clips/{frames}.mp4").write_bytes(tiny_video(frames).getvalue())
        Image.new("L", (64, 32), 255).save(tmp_path / f"clips/{frames}.mask.png")
    Image.new("RGB", (8, 8)).save(tmp_path / "stills/a.png")
    model = dk.load(Scaled())
    model.frame_multiple = 4

    watcher = seen(model, [tmp_path / "clips", tmp_path / "stills"], workers=1)
    assert [watcher.clean[f"{frames}.mp4"].shape[1] for frames in (8, 9, 16, 17)] == [5, 9, 13, 17]
    assert watcher.paired["8.mp4"] == {"mask": (1, 5, 16, 32)} and watcher.clean["a.png"].shape == (
        3,
        8,
        8,
    )


@pytest.mark.parametrize("with_vae", [False, True])
def test_a_bucket_list_of_latents_trains_as_it_is(with_vae, tmp_path):
    latents = {
        "fox_sd3_latent.pt": torch.randn(4, 5, 7).half(),
        "cat_sd3_latent.pt": torch.randn(4, 8, 4).half(),
    }
    for name, latent in latents.items():
        torch.save(latent, file := BytesIO())
        (tmp_path / name).write_bytes(brotli.compress(file.getvalue()))
    (tmp_path / "bucket_list.json").write_text(
        json.dumps(dict(zip(["56x40", "32x64"], zip(latents), strict=True)))
    )

    model = dk.load(
        "sit-nano", tmp_path, depth=1, vae=tiny_vae(shift_factor=0.5) if with_vae else None
    )
    clean = seen(model, tmp_path, cache=tmp_path / "cache").clean
    assert all(torch.equal(clean[name], latent.float()) for name, latent in latents.items())
    if with_vae:
        assert model.size in [(10, 14), (16, 8)]
    else:
        with pytest.raises(dk.UserError, match="cannot draw latents"):
            dk.fit(model, tmp_path, steps=1, seed=1, validation={})


@pytest.mark.slow
def test_a_released_vae_gives_its_own_latents_through_the_cache(tmp_path):
    name = "stabilityai/sd-vae-ft-ema"
    try:
        stock = AutoencoderKL.from_pretrained(name).requires_grad_(False)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    data = dk.source(
        [str(get_sample_data("grace_hopper.jpg", asfileobj=False))], resolution=(128, 96)
    )
    model, pixels = dk.load("sit-nano", vae=name, depth=1, patch_size=2), data[0].pixels[None]
    drawn = seen(
        model,
        data,
        cache={"path": tmp_path / "cache", "dtype": "bf16"},
        cpu=True,
        out=tmp_path / "run",
    ).clean
    (latent,) = drawn.values()

    assert (
        latent - 0.18215 * stock.encode(pixels).latent_dist.mean[0]
    ).abs().max() < 0.05 and 0.5 < latent.std() < 2
    assert (
        dk.load(tmp_path / "run").decode(latent[None]) - stock(pixels).sample
    ).abs().mean() < 0.01
    assert not (tmp_path / "run/final/vae").exists()
