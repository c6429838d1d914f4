"""An EMA that is made from snapshots is the one that the run would have tracked."""

import shutil

import pytest
import torch
from click.testing import CliRunner
from torch.nn.utils import parameters_to_vector

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.models.checkpoints.listing import snapshots_in, step_of
from diffusion_kit.testing import Interrupt, assert_same, tiny_sit, tiny_table

USUAL = dict(
    steps=20,
    batch_size=2,
    optimizer={"lr": 0.01},
    ema={"snapshot_every": 2},
    checkpoint={"every": 12},
    cpu=True,
    progress=False,
)


def train(out, **options):
    return dk.fit(tiny_sit(), tiny_table(4), out=out, **USUAL | options)


def vector(model):
    return parameters_to_vector(model.denoiser.parameters()).detach()


def post_hoc(folder, sigma_rel=0.15):
    return vector(dk.load(folder, ema={"sigma_rel": sigma_rel}))


class Trail(dk.Callback):
    """Keeps the weights after every update."""

    def before_fit(self, run):
        self.weights = []

    def after_step(self, run):
        self.weights.append(vector(run.model))


def tracked(weights, gamma):
    """The EMA of Karras et al. 2024, by their recurrence."""
    average = weights[0]
    for n, weight in enumerate(weights, 1):
        decay = (1 - 1 / n) ** (gamma + 1)
        average = decay * average + (1 - decay) * weight
    return average


def sigma_rel_of(gamma):
    return (gamma + 1) ** 0.5 / (gamma + 2) / (gamma + 3) ** 0.5


def assert_is_tracked(folder, weights, gamma=4):
    """The error is taken as a share of how far that EMA lies from the raw weights."""
    wanted = tracked(weights, gamma)
    error = post_hoc(folder, sigma_rel_of(gamma)) - wanted
    assert error.norm() < 0.03 * (wanted - weights[-1]).norm()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    trail = Trail()
    run = train(tmp_path_factory.mktemp("whole"), callbacks=[trail])
    return run, trail.weights


def test_any_length_is_the_tracked_one(whole):
    run, weights = whole
    for gamma in (2, 4, 10):
        assert_is_tracked(run.out, weights, gamma)
    assert_is_tracked(run.out / "checkpoints/step-000012", weights[:12])


def test_snapshots_change_nothing_else(whole):
    assert_same(train(None, ema=True, checkpoint=False), whole[0])


def test_a_resumed_run_has_the_same_snapshots(whole, tmp_path):
    # As if it were killed after the snapshot of step 8, which it made at another rate.
    train(tmp_path, callbacks=[Interrupt(5)])
    train(tmp_path, resume=True, optimizer={"lr": 0.1}, callbacks=[Interrupt(8)])
    shutil.rmtree(tmp_path / "checkpoints/step-000008")
    train(tmp_path, resume=True)
    assert torch.equal(post_hoc(tmp_path), post_hoc(whole[0].out))

    train(tmp_path, overwrite=True, steps=3)
    assert [step_of(each) for each in snapshots_in(tmp_path)] == [2]


def test_snapshots_that_are_turned_on_again_begin_afresh(tmp_path, caplog):
    train(tmp_path, steps=2)
    train(tmp_path, steps=3, ema=True, resume=True)
    train(tmp_path, steps=15, resume=True, callbacks=[trail := Trail()])
    assert "A post-hoc EMA begins here" in caplog.text
    assert_is_tracked(tmp_path, trail.weights)


def test_updates_that_the_ema_leaves_out_do_not_count(tmp_path):
    train(tmp_path, steps=13, ema={"snapshot_every": 1, "every": 2}, callbacks=[trail := Trail()])
    assert_is_tracked(tmp_path, trail.weights[1::2])


def test_the_command_line_exports_any_length(whole, tmp_path):
    out = whole[0].out
    words = ["export", str(out), "--ema", "sigma_rel=0.15", "--out", str(tmp_path)]
    CliRunner().invoke(main, words, catch_exceptions=False)
    assert torch.equal(vector(dk.load(tmp_path)), post_hoc(out))


def test_what_cannot_be_made_says_why(whole, tmp_path, caplog):
    out = shutil.copytree(whole[0].out, tmp_path / "run")
    (out / "snapshots/step-000004/state.safetensors").write_bytes(b"")
    train(plain := tmp_path / "plain", steps=1, ema=True)
    for folder, ema, message in [
        (out, {"sigma_rel": 0.15}, "step-000004 is damaged.*delete it"),
        (out, {"sigma_rel": 0.5}, "0.28"),
        (out, 0.99, "a length such as"),
        (out / "snapshots/step-000002", None, "is a snapshot"),
        (plain, {"sigma_rel": 0.15}, "no snapshots"),
    ]:
        with pytest.raises(dk.UserError, match=message):
            dk.load(folder, ema=ema)
    with pytest.raises(dk.UserError, match="Give the run an `out`"):
        train(None, checkpoint=False)

    shutil.rmtree(out / "snapshots")
    post_hoc(out, 0.25)
    assert "only roughly matched" in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "pipeline"])
def test_two_processes_give_the_same(parallel, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    options = {"steps": 6, "optimizer": {"name": "sgd", "lr": 0.1}, "accumulate": 2}
    train(one, **options)
    if parallel != "pipeline":
        options["accumulate"] = 1
    train(two, devices=2, parallel=parallel, callbacks=[Interrupt(3)], **options)
    train(two, devices=2, parallel=parallel, resume=True, **options)
    assert len(snapshots_in(two)) == 3
    torch.testing.assert_close(post_hoc(two), post_hoc(one))
