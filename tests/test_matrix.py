"""Every add-on on every transformer family. Run this file as a script to write the docs' table."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.core.provenance import record_of, update_record
from diffusion_kit.core.registry import SHORT_NAMES
from diffusion_kit.testing import tiny_dino, tiny_step
from diffusion_kit.tiny_pipelines import FAMILIES, tiny_clips, tiny_model
from diffusion_kit.train.numerics import blockwise

PAGE = Path(__file__).parent.parent / "nbs/methods.qmd"
ADDONS = {
    "Tread": (dk.Tread, []),
    "Sprint": (dk.Sprint, []),
    "Repa": (lambda: dk.Repa(tiny_dino(), head_width=8), ["repa"]),
    "iREPA": (lambda: dk.Repa(tiny_dino(), variant="irepa"), ["irepa"]),
    "Reg": (lambda: dk.Reg(tiny_dino(), head_width=8), ["reg_align", "reg_token"]),
    "Sra": (dk.Sra, ["sra"]),
    "LayerSync": (dk.LayerSync, ["layersync"]),
    "Contrastive": (dk.Contrastive, ["contrastive"]),
    "Dispersive": (dk.Dispersive, ["dispersive"]),
}
TITLES = [
    "SiT",
    "DiT",
    "SD3",
    "Flux",
    "Flux 2",
    "Qwen-Image",
    "Z-Image",
    "Wan",
    "HunyuanVideo",
    "LTX-Video",
]
ONLY = {"Sprint": ("sit", "dit", "wan", "ltx"), "Reg": ("sit", "dit", "sd3")}
REFUSALS = {
    "Sprint": "Sprint cannot drop a path that also rewrites",
    "Reg": "has no place for an extra token",
}
QUICK = ("sit", "dit", "sd3", "flux", "wan")


def train(family, *addons):
    data = tiny_clips(3, 16, frames=(model := tiny_model(family)).frames and 5)
    sgd = {"name": "sgd", "lr": 0.01}
    return dk.fit(model, data, steps=2, optimizer=sgd, addons=addons, cpu=True, progress=False)


@cache
def baseline(family):
    return torch.nn.utils.parameters_to_vector(train(family).model.denoiser.parameters())


def gradients(model, addon):
    """Of two forward passes before one backward."""
    steps = [tiny_step(model, seed=seed) for seed in (0, 1)]
    loss = 0
    with addon.hooked(model):
        for step in steps:
            addon.before_forward(model, step)
            loss += sum((dk.Denoise().losses(model, step) | addon.losses(model, step)).values())
        return torch.autograd.grad(
            loss, [*model.denoiser.parameters(), *addon.parameters()], allow_unused=True
        )


def traces(module):
    return [
        (sorted(vars(part)), len(part._forward_hooks), len(part._forward_pre_hooks))
        for part in module.modules()
    ]


def works(name, family):
    return family in ONLY.get(name, FAMILIES)


@pytest.mark.parametrize("name", ADDONS)
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f not in QUICK)) for f in FAMILIES]
)
def test_an_addon_works_on_a_family_or_is_refused(name, family):
    make, terms = ADDONS[name]
    if not works(name, family):
        with pytest.raises(dk.UserError, match=REFUSALS[name]):
            train(family, make())
        return

    run = train(family, addon := make())
    model = run.model
    assert [key[5:] for key in run.history[-1] if key.startswith("loss/")] == [
        "denoise",
        *terms,
    ] and not run.skipped
    assert (
        torch.nn.utils.parameters_to_vector(model.denoiser.parameters()) - baseline(family)
    ).abs().max() > 1e-6

    plain = gradients(model, addon)
    assert all(each.abs().sum() > 0 for each in plain[len(list(model.denoiser.parameters())) :]), (
        "an idle head"
    )
    with blockwise(model, checkpointing=True):
        assert_close(gradients(model, addon), plain)
    if family != "sit":  # diffusers' own switch, as someone's loop would set it
        model.denoiser.enable_gradient_checkpointing()
        assert_close(gradients(model, addon), plain)

    untouched = tiny_model(family)
    untouched.denoiser.load_state_dict(model.denoiser.state_dict())
    needed = record_of(model.denoiser).addons  # which a new adapter must find
    assert needed == model.addons
    update_record(untouched.denoiser, addons=needed)
    assert traces(model.denoiser) == traces(untouched.denoiser)
    assert torch.equal(*(each.forward(tiny_step(each)) for each in (model, untouched)))


def table():
    rows = [["", *ADDONS], ["---"] * (1 + len(ADDONS))]
    for title, family in zip(TITLES, FAMILIES, strict=True):
        rows.append([title, *("yes" if works(name, family) else "refused" for name in ADDONS)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    return re.sub(r"(?<=## On which models\n\n)(\|.*\n)+", table(), PAGE.read_text("utf-8"))


def test_the_docs_table_says_what_is_tested():
    for_a_lora = {"preservation"}  # which touches no tokens, and is in test_subjects.py
    assert {name.lower() for name in ADDONS} | for_a_lora >= set(SHORT_NAMES["addon"])
    assert table() in PAGE.read_text("utf-8"), "Run `python tests/test_matrix.py`."


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
