"""Every built-in method passes `check_trick`, or is refused for the reason that is listed here."""

import pytest

import diffusion_kit as dk
from diffusion_kit.testing import tiny_dino, tiny_table, tiny_vae

TWO_TIMES = {"model": {"depth": 2, "two_times": True}}
DMD2 = {"name": "dmd2", "critic_updates": 2}
DECODE = {
    "perceptual_network": tiny_dino(),
    "adversarial_weight": 0.5,
    "adversarial_start": 0.25,
    "critic_width": 4,
    "critic_depth": 2,
}
VAE = {
    "model": lambda seed: tiny_vae().module.requires_grad_(),
    "data": dk.source(tiny_table(20, mode="RGB", size=16), holdout=0.2),
    "objective": "decode",
}

# For each method: the trick, what it shares with its baseline, and what is refused.
METHODS = {
    "x": ({"model": {"prediction": "x"}}, {}, {}),
    "edm": ({"model": {"prediction": "edm"}}, {}, {}),
    "learned weighting": ({"objective": {"weighting": "learned"}}, {}, {}),
    "ot coupling": ({"objective": {"coupling": "ot"}}, {"batch_size": 4}, {}),
    "meanflow": ({"objective": "meanflow"}, TWO_TIMES, {}),
    "improved meanflow": ({"objective": {"name": "meanflow", "improved": True}}, TWO_TIMES, {}),
    "dmd2": ({"objective": DMD2}, {}, {}),
    "dmd2 as a LoRA": ({"objective": DMD2}, {"model": {"depth": 2, "lora": {"rank": 2}}}, {}),
    "post-hoc EMA": ({"ema": {"snapshot_every": 2}}, {}, {}),
    "decoder": ({"objective": DECODE}, VAE, {}),
}
SWEPT = {"edm", "improved meanflow", "dmd2 as a LoRA"}  # each has a near relative in CI


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SWEPT)) for name in METHODS]
)
def test_a_method(name, quick_ranks):
    trick, shared, refusals = METHODS[name]
    report = dk.check_trick(trick, **{"model": {"depth": 2}, "steps": 4, "batch_size": 2} | shared)

    assert report.refused.keys() == refusals.keys(), report
    for check, result in report.results.items():
        assert result.status == "passed" or refusals[check] in result.detail
