"""What a run holds on its device, and how much it computes there."""

import pytest
import torch
from simulated_gpu import simulated_gpu, storage_of
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import diffusion_kit as dk
from diffusion_kit.optim import muon
from diffusion_kit.testing import tiny_sit, tiny_table

OPTIONS = {"steps": 2, "batch_size": 2, "workers": 0, "progress": False}
simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="the simulation needs no GPU")


def dtypes_computed(model, **options):
    """Those of a layer's results in training, and in validation."""
    seen = {True: set(), False: set()}

    def note(layer, args, result):
        seen[torch.is_grad_enabled()].add(result.dtype)

    with model.blocks[0].attn.to_q.register_forward_hook(note):
        validation = {"every": 2, "prompts": [{"num_inference_steps": 1}]}
        dk.fit(model, tiny_table(2), validation=validation, cpu=True, **OPTIONS | options)
    return seen[True], seen[False]


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        ("bf16", None, torch.bfloat16),
        ("bf16", "fp32", torch.float32),
        (None, "bf16", torch.bfloat16),
    ],
)
def test_a_full_fine_tune_computes_and_validates_in_its_precision(dtype, precision, expected):
    model = dk.load(tiny_sit(), dtype=dtype)
    assert dtypes_computed(model, precision=precision) == ({expected}, {expected})
    assert {p.dtype for p in model.denoiser.parameters()} == {torch.float32}


@simulated
@pytest.mark.parametrize("ema", [{"device": "cpu"}, {"dtype": "bf16"}])
def test_an_ema_of_another_kind_takes_no_more_of_the_device_when_it_is_used(ema):
    with simulated_gpu() as gpu:
        run = dk.fit(tiny_sit(), tiny_table(2), ema=ema, **OPTIONS)
        weights = dict(run.learner.named_parameters())
        trained = {name: p.detach().cpu() for name, p in weights.items()}
        before = gpu.bytes
        with run.averaged():
            assert gpu.bytes == before
            for name, average in run.ema.weights.items():
                assert torch.equal(weights[name].cpu(), average.cpu().float())
        assert gpu.bytes == before
        assert all(torch.equal(p.cpu(), trained[name]) for name, p in weights.items())


class Saved(dk.Trainer):
    """Notes the bytes of the weights, and of all that the forward pass saves for backward."""

    def losses(self, phase, batch):
        tensors = list(self.run.model.denoiser.parameters())
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: tensors.append(x) or x, lambda x: x
        ):
            terms = super().losses(phase, batch)
        Saved.bytes = sum(storage.nbytes() for storage in set(map(storage_of, tensors)))
        return terms


def test_fp8_needs_less_than_bf16_with_no_checkpointing_and_trains_as_it_does_with():
    def train(dtype, **options):
        model = dk.load(tiny_sit(width=128), lora={"rank": 2}, dtype=dtype)
        dk.fit(model, tiny_table(2), cpu=True, **OPTIONS | options)
        return model.denoiser

    train("bf16", trainer=Saved)
    in_bf16 = Saved.bytes
    narrow = train("fp8", trainer=Saved)
    assert Saved.bytes == in_bf16 - sum(p.numel() for p in narrow.parameters() if p.itemsize == 1)

    learnt = [
        [p for p in denoiser.parameters() if p.requires_grad]
        for denoiser in (narrow, train("fp8", gradient_checkpointing=True))
    ]
    assert_close(*learnt, atol=0, rtol=0)


@pytest.mark.sweep
def test_fp8_compiles_with_no_checkpointing():
    models = [dk.load(tiny_sit(), lora={"rank": 2}, dtype="fp8") for _ in range(2)]
    for model, compile in zip(
        models, [False, {"backend": "eager", "fullgraph": True}], strict=True
    ):
        dk.fit(model, tiny_table(2), cpu=True, compile=compile, **OPTIONS)
    assert_close(*([p for p in m.denoiser.parameters() if p.requires_grad] for m in models))


def counting(folder):
    """A callback that writes the operations of each process's last step of its optimizer."""

    class Counting(dk.Callback):
        def before_fit(self, run):
            self.stack_values = muon._MAX_STACK_VALUES
            muon._MAX_STACK_VALUES = 1  # as at full size, where each matrix is a stack

        def before_update(self, run):
            self.counter = FlopCounterMode(display=False).__enter__()

        def after_step(self, run):
            self.counter.__exit__(None, None, None)
            file = folder / f"{run.rank} of {run.world_size}"
            file.write_text(str(self.counter.get_total_flops()))

        def after_fit(self, run):
            muon._MAX_STACK_VALUES = self.stack_values

    return Counting()


@pytest.mark.parametrize("plan", ["ddp", pytest.param("fsdp", marks=pytest.mark.sweep)])
def test_processes_divide_muons_work(plan, quick_ranks, tmp_path):
    options = OPTIONS | {"optimizer": {"name": "muon", "lr": 0.01}, "cpu": True}
    alone, shared = (
        dk.fit(tiny_sit(depth=2), tiny_table(4), callbacks=[counting(tmp_path)], **options | more)
        for more in ({"accumulate": 2}, {"devices": 2, "parallel": plan})
    )
    weights = [run.model.denoiser.state_dict() for run in (alone, shared)]
    assert_close(*weights, atol=1e-4, rtol=1e-4)
    work = {file.name: int(file.read_text()) for file in tmp_path.iterdir()}
    assert work["0 of 2"] == work["1 of 2"] == work["0 of 1"] / 2 > 0
