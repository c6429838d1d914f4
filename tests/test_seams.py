"""The seams that tricks are written on, used through `fit` as a researcher would."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import assert_same, randomize, tiny_sit, tiny_table

DATA = tiny_table(12)


def train(model, steps=2, **options):
    usual = dict(batch_size=4, optimizer={"lr": 0.01, "eps": 1e-3}, cpu=True, progress=False)
    return dk.fit(model, DATA, steps=steps, **usual | options)


def with_lora(**options):
    return dk.load(tiny_sit(depth=4, **options), lora={"rank": 2})


class Dpo(dk.Denoise):
    """Prefers each picture to its negative."""

    def gain(self, model, step):
        with torch.no_grad(), model.without_adapters():
            reference = model.forward(step.copy())
        errors = (reference - step.target) ** 2 - (model.forward(step) - step.target) ** 2
        return errors.flatten(1).mean(1)

    def losses(self, model, step):
        rejected = step.copy(clean=-step.clean)
        rejected.renoise()
        margin = self.gain(model, step) - self.gain(model, rejected)
        step.metrics["accuracy"] = (margin > 0).float()
        return {"dpo": -F.logsigmoid(500 * margin).mean()}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("prediction", ["flow", "x"])
def test_dpo_starts_at_ln_2_under_routing(prediction, checkpointing):
    run = train(
        with_lora(prediction=prediction),
        objective=Dpo(),
        addons=[dk.Tread(0.5, start=1, end=2)],
        gradient_checkpointing=checkpointing,
    )
    first, second = run.history
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert second["loss"] == second["loss/dpo"] != pytest.approx(math.log(2), abs=1e-4)
    assert "metric/accuracy" in second


class Drift(dk.Addon):
    """Calls the bare network, outside any step of its own."""

    def losses(self, model, step):
        with torch.no_grad(), model.without_adapters():
            reference = model.predict(step.noisy, step.t, step.condition)
        step.metrics["drift"] = (step.prediction - reference).abs().mean()
        return {}


def test_a_second_pass_shares_the_route_and_changes_no_training():
    def routed(*more):
        return train(with_lora(), addons=[dk.Tread(0.5, start=1, end=2), *more])

    watched, plain = routed(Drift()), routed()
    drifts = [row.pop("metric/drift") for row in watched.history]
    assert drifts[0] == 0 < drifts[1]
    assert_same(watched, plain)


class ThroughTheBase(dk.Addon):
    """Takes a gradient through the frozen base."""

    def losses(self, model, step):
        with model.without_adapters():
            again = model.forward(step.copy(noisy=step.prediction))
        return {"again": again.square().mean()}


def test_checkpointing_runs_a_block_again_with_the_adapters_that_it_had():
    def trained(**options):
        return train(with_lora(), addons=[ThroughTheBase()], **options)

    assert_same(trained(gradient_checkpointing=True), trained())


class Flip(dk.Addon):
    def before_forward(self, model, step):
        step.renoise(noise=step.noise.flip(0), t=step.t / 2)


class FlippedByHand(dk.Denoise):
    def prepare(self, model, batch, generator):
        step = super().prepare(model, batch, generator)
        noise, t = step.noise.flip(0), step.t / 2
        share = t.view(-1, 1, 1, 1)
        noisy = (1 - share) * step.clean + share * noise
        return replace(step, t=t, noisy=noisy, target=noise - step.clean)


def test_renoising_gives_what_the_formulas_give():
    renoised = train(tiny_sit(), addons=[Flip()])
    assert_same(renoised, train(tiny_sit(), objective=FlippedByHand()))
    assert renoised.history != train(tiny_sit()).history


class Norm(dk.Callback):
    def before_update(self, run):
        gradients = [p.grad.flatten() for p in run.model.denoiser.parameters()]
        run.log(norm=torch.cat(gradients).norm())


def test_before_update_sees_gradients_unscaled_and_unclipped():
    def norm(**options):
        return train(tiny_sit(), 1, callbacks=[Norm()], **options).history[0]["norm"]

    plain = norm(clip_norm=None)
    assert plain > 0.1
    assert norm(clip_norm=0.001) == plain
    assert norm(precision="fp16", loss_scale=128) == pytest.approx(plain, rel=0.02)


class Watch(dk.Addon):
    def losses(self, model, step):
        step.metrics["t"] = step.t
        step.metrics["noisy t"] = step.t.where(step.t > 0.5, torch.nan)
        if step.batch.labels[0]:  # on one rank only, at times
            step.metrics["sometimes"] = step.t.mean()
        return {}


@pytest.mark.slow
def test_two_ranks_log_the_metrics_and_see_the_gradients_of_one(quick_ranks):
    def history(**options):
        return train(tiny_sit(), 4, addons=[Watch()], callbacks=[Norm()], **options).history

    assert history(devices=2) == [pytest.approx(row, rel=1e-4) for row in history(accumulate=2)]


@pytest.mark.parametrize("name", ["x", "edm"])
def test_a_lora_with_a_prediction_reopens_as_itself(name, tmp_path):
    base = tiny_sit().save(tmp_path / "base")
    model = dk.load(base, lora={"rank": 2}, prediction=name)
    randomize(torch.nn.ParameterList(p for p in model.denoiser.parameters() if p.requires_grad))
    prompt = {"label": 0, "num_inference_steps": 3, "height": 8, "width": 8}
    expected = model.sample(prompt, output="tensor")
    for format in (None, "merged"):
        reopened = dk.load(model.save(tmp_path / str(format), format))
        assert_close(reopened.sample(prompt, output="tensor"), expected, atol=1e-4, rtol=0)


def test_a_pass_with_no_gradient_takes_none_from_the_next():
    """Some versions of torch would reuse the weights that autocast has cast in it."""

    class Peeking(dk.Addon):
        def before_forward(self, model, step):
            with torch.no_grad():
                model.forward(step.copy())

    plain, peeking = (
        train(tiny_sit(), precision="bf16", addons=addons) for addons in ([], [Peeking()])
    )
    assert peeking.history == plain.history
