"""A path that starts with `~` is in the user's home, whichever argument takes it."""

from PIL import Image
from torch import nn

import diffusion_kit as dk
from diffusion_kit.testing import tiny_sit


def test_every_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    for folder in (home / "pictures", here):
        folder.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(here)
    for number in range(12):
        Image.effect_noise((8, 8), 50).save(home / f"pictures/{number}.png")
    (home / "prompts.csv").write_text("seed,num_inference_steps\n1,2\n")

    data, quick = dk.source("~/pictures", holdout=0.5), {"progress": False, "cpu": True}
    small = {"name": "sit-nano", "depth": 2, "width": 16, "heads": 2}
    validation = {"prompts": "~/prompts.csv"}
    run = dk.fit(
        dk.load(**small, data=data), data, steps=2, validation=validation, out="~/run", **quick
    )
    dk.fit(dk.load(**small, data=data), data, steps=3, resume_from="~/run", out="~/branch", **quick)
    assert dk.open_run("~/branch").step == 3
    assert dk.load("~/run").sample(*dk.read_prompts("~/prompts.csv")) == run.sample(
        *dk.read_prompts("~/prompts.csv")
    )

    tiny_sit(lora={"rank": 2}).save("~/lora")
    tiny_sit(lora={"init": "~/lora"})
    dk.Video([Image.new("RGB", (16, 16))] * 2).save("~/clip.mp4")
    judge = {
        "samples": 4,
        "encoder": nn.AvgPool2d(4),
        "sampling": {"num_inference_steps": 2},
        "real": "~/pictures",
    }
    result = dk.compare(
        {"a": {}}, small, data, steps=1, seeds=1, quality=judge, out="~/compared", **quick
    )
    result.to_csv("~/table.csv")

    assert {"run", "branch", "lora", "clip.mp4", "compared", "table.csv"} <= {
        path.name for path in home.iterdir()
    }
    assert dk.Cache("~/cache").path == home / "cache" and list(here.iterdir()) == []
