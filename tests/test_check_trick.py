"""`check_trick` finds each fault that was put in on purpose, and passes the mended trick."""

import re

import pytest
import torch
from torch import nn

import diffusion_kit as dk
from diffusion_kit.checking.checks import CHECKS
from diffusion_kit.checking.trick import TrickFailed, check_trick

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_ranks")]

GLOBAL = torch.Generator()


def size(step):
    return step.prediction.float().square().mean()


class NotFinite(dk.Addon):
    def losses(self, model, step):
        return {"log": size(step) / (step.progress != 0.25)}


class Detached(dk.Addon):
    def losses(self, model, step):
        return {"size": size(step).detach()}


class GlobalGenerator(dk.Addon):
    def before_forward(self, model, step):
        step.renoise(noise=torch.randn(step.noise.shape, generator=GLOBAL))


class CountsEveryPass(dk.Addon):
    passes = 0

    def hooks(self, model):
        def count(*_):
            self.passes += 1

        yield model.blocks[0].register_forward_hook(count)

    def losses(self, model, step):
        return {"size": size(step) / self.passes}


class UnsavedCounter(dk.Addon):
    updates = 0

    def after_update(self, model):
        self.updates += 1

    def losses(self, model, step):
        return {"size": size(step) * self.updates}


class SavedCounter(UnsavedCounter):
    def get_extra_state(self):
        return self.updates

    def set_extra_state(self, state):
        self.updates = state


class UnexportedHook(dk.Addon):
    def hooks(self, model):
        yield model.blocks[0].register_forward_hook(lambda block, inputs, tokens: tokens.tanh())


class ExportedHook(UnexportedHook):
    needed_to_sample = True


class DrawsInsideABlock(dk.Addon):
    def before_forward(self, model, step):
        self.generator = step.generator

    def hooks(self, model):
        def scale(layer, inputs, output):
            if model.denoiser.training:
                return output * torch.rand((), generator=self.generator)

        layer = next(each for each in model.blocks[0].modules() if isinstance(each, nn.Linear))
        yield layer.register_forward_hook(scale)


class SmallDifference(dk.Addon):
    def losses(self, model, step):
        difference = (step.prediction + 300) - 300
        return {"size": difference.float().abs().mean() * 10}


class RunningMean(dk.Addon):
    def setup(self, model):
        self.register_buffer("mean", torch.ones(()))

    def losses(self, model, step):
        self.mean = 0.5 * self.mean + 0.5 * size(step).detach()
        return {"size": size(step) / self.mean}


class SharedRunningMean(RunningMean):
    total = 0
    count = 0

    def losses(self, model, step):
        self.total += size(step).detach()
        self.count += 1
        return {"size": size(step) / self.mean}

    def after_update(self, model):
        mean = self.total / self.count
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(mean)
            mean /= torch.distributed.get_world_size()
        self.mean = 0.5 * self.mean + 0.5 * mean
        self.total = self.count = 0


class NeedsATarget(dk.Addon):
    """Its hook fails in the held-out loss, which has a batch and no progress."""

    def hooks(self, model):
        def note(*_):
            if model.step.batch:
                model.step.metrics["left"] = 1 - model.step.progress

        yield model.blocks[0].register_forward_hook(note)


class RefusesCheckpointing(dk.Callback):
    def before_fit(self, run):
        if run.settings.gradient_checkpointing:
            raise dk.UserError("It reads activations.")

    def after_step(self, run):
        run.log(seen=run.samples)


def only(name, trick, **options):
    return check_trick(trick, {"depth": 1}, skip=CHECKS.keys() - {name}, steps=4, **options)


@pytest.mark.parametrize(
    ("broken", "name", "cause", "mended"),
    [
        (NotFinite, "trains", "not finite at step 2", None),
        (Detached, "acts", "It logs loss/size, and the model ends as it does without", None),
        (GlobalGenerator, "repeats", "At step 1, loss is", None),
        (CountsEveryPass, "validates", "At step 1, loss is", None),  # step 0 is drawn
        (UnsavedCounter, "resumes", "At step 3.*changes UnsavedCounter.updates", SavedCounter),
        (UnexportedHook, "reopens", "(?s)from those of the live.*needed_to_sample", ExportedHook),
        (NeedsATarget, "compares", "It raises TypeError", None),
        (DrawsInsideABlock, "checkpointing", "At step 1, grad_norm is", None),
        (SmallDifference, "bf16", "The first loss/size is", None),
        (RunningMean, "ranks", "(?s)At step 1, loss is.*all_reduce", SharedRunningMean),
    ],
)
def test_a_fault_is_found_with_its_cause(broken, name, cause, mended):
    with pytest.raises(TrickFailed, match=f"^The trick fails {name}") as caught:
        only(name, broken())
    assert re.search(cause, caught.value.report.failed[name])
    if mended:
        assert only(name, mended()).results[name].status == "passed"


def test_one_fault_does_not_fail_the_checks_that_rest_on_it():
    with pytest.raises(TrickFailed) as caught:
        check_trick(GlobalGenerator(), {"depth": 1}, steps=2)
    assert list(caught.value.report.failed) == ["repeats"]
    assert caught.value.report.results["resumes"].status == "skipped"


def test_a_refusal_is_reported_and_a_watcher_counts_as_acting():
    skip = CHECKS.keys() - {"acts", "checkpointing"}
    report = check_trick(RefusesCheckpointing(), {"depth": 1}, skip=skip, steps=2)
    assert report.refused == {"checkpointing": "It reads activations."}
    assert "adds seen" in report.results["acts"].detail


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, x, t, condition):
        return self.layer(x)


def test_a_network_of_ones_own_reopens():
    skip = CHECKS.keys() - {"acts", "resumes", "reopens"}
    report = check_trick({"model": {"prediction": "x"}}, lambda seed: Network(), skip=skip, steps=2)
    assert report.results["reopens"].status == "passed"
