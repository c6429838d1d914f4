"""Two optimizers in real processes."""

import pytest
import torch
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import Adversarial, tiny_sit, tiny_table

ADAM = {"lr": 0.01, "eps": 1e-3}


class SameCritic(dk.Callback):
    """Fails if the ranks' critics drift apart."""

    def after_step(self, run):
        if run.world_size > 1:
            own = torch.nn.utils.parameters_to_vector(run.settings.objective.critic.parameters())
            main = own.detach().clone()
            torch.distributed.broadcast(main, 0)
            assert torch.equal(own, main)


def train(steps=5, **options):
    data = [dk.source(tiny_table(7)), dk.source(tiny_table(2), resolution=(8, 12))]
    options = dict(objective=Adversarial(), callbacks=[SameCritic()], optimizer=ADAM) | options
    usual = dict(batch_size=3, ema=0.5, clip_norm=0.5, cpu=True, progress=False)
    return dk.fit(tiny_sit(), data, steps=steps, **usual | options)


@pytest.mark.parametrize(
    ("parallel", "replicas", "precision"),
    [
        ("ddp", 2, "fp32"),
        pytest.param("fsdp", 2, "fp32", marks=pytest.mark.slow),
        pytest.param("tensor", 1, "fp32", marks=pytest.mark.sweep),
        pytest.param("ddp", 2, "fp16", marks=pytest.mark.sweep),
        pytest.param("ddp", 2, "bf16", marks=pytest.mark.sweep),
    ],
)
def test_two_ranks_give_what_one_gives_and_hand_over_to_it(
    parallel, replicas, precision, tmp_path, quick_ranks
):
    alone = dict(accumulate=2 * replicas, precision=precision)
    shared = dict(accumulate=2, precision=precision, devices=2, parallel=parallel)
    close = dict(atol=1e-5 if precision == "fp32" else 1e-3, rtol=1e-3)

    two, one = train(3, out=tmp_path, **shared), train(3, **alone)
    assert_close(two.learner.state_dict(), one.learner.state_dict(), **close)
    assert two.history == [pytest.approx(row, rel=1e-3) for row in one.history]

    resumed, whole = train(out=tmp_path, resume=True, **alone), train(**alone)
    assert_close(resumed.learner.state_dict(), whole.learner.state_dict(), **close)


class ByHand(dk.Trainer):
    """Makes its gradients where DDP's hooks do not see them."""

    def accumulate(self, phase, micro_batches):
        weights = self.optimizers[phase.name].parameters
        for batch in micro_batches:
            with self.strategy.syncing(batch.is_last):
                loss = sum(self.losses(phase, batch).values())
                loss = loss * batch.share * self.strategy.replicas
                for p, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                    p.grad = gradient if p.grad is None else p.grad + gradient


@pytest.mark.slow
def test_a_trainer_that_sets_gradients_itself_keeps_the_ranks_in_step(quick_ranks):
    two, one = train(devices=2, trainer=ByHand), train(accumulate=2)
    assert_close(two.learner.state_dict(), one.learner.state_dict(), atol=1e-5, rtol=1e-3)


def test_sharded_plans_refuse_what_they_cannot_do():
    class Inside(Adversarial):
        def setup(self, model):
            super().setup(model)
            self.inside = [model.blocks[0]]

        def optimizers(self):
            return {"critic": (self.inside[0], {})}

    class Mine(dk.Trainer): ...

    for options, message in [
        ({"parallel": "pipeline"}, "an objective's phases"),
        ({"parallel": "pipeline", "objective": None, "trainer": Mine}, "a trainer of your own"),
        ({"parallel": "fsdp", "objective": Inside()}, "trains a part of the denoiser"),
    ]:
        with pytest.raises(dk.UserError, match=message):
            train(devices=2, **options)
