"""Swapping blocks changes no bit of a run, and the device holds at most two of them."""

import copy
from importlib.util import find_spec
from weakref import ref

import pytest
import torch
import torch.distributed as dist
from simulated_gpu import poison, simulated_gpu, storage_of
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.core.identity import plain_parts
from diffusion_kit.core.memory.packing import pack, spill_file, unpack
from diffusion_kit.models.adapters import block_swap
from diffusion_kit.models.adapters.block_swap import swapped_blocks
from diffusion_kit.models.adapters.four_bit import saving_linear
from diffusion_kit.parallel.mesh import Division
from diffusion_kit.parallel.ranks import DataParallel
from diffusion_kit.testing import Interrupt, randomize, tiny_sit, tiny_step, tiny_table
from diffusion_kit.tiny_pipelines import (
    PIPELINES,
    randomize_lora,
    tiny_clips,
    tiny_model,
    tiny_pipeline,
)

FRAMES = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3}
OPTIONS = {"steps": 2, "batch_size": 2, "optimizer": {"lr": 0.01}, "workers": 0, "progress": False}
PROMPT = {"num_inference_steps": 2}
sweep = pytest.mark.sweep
simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="the simulation needs no GPU")


def parts_of(weight):
    state = getattr(weight, "quant_state", None)
    return [weight, state.absmax] if state is not None else plain_parts(weight)


class Fetches(list):
    """Weak references to the memory of each block's copies, in the order of their fetching."""

    most = 0  # blocks whose copies were alive at once

    def note(self, copies):
        parts = [part for weight in copies.values() for part in parts_of(weight)]
        self.append([ref(storage_of(part)) for part in parts])
        self.most = max(self.most, self.alive)
        for released in self[:-2]:
            for storage in filter(None, (each() for each in released)):
                poison(torch.empty(0, dtype=torch.uint8).set_(storage))

    @property
    def alive(self):
        return sum(any(each() is not None for each in block) for block in self)


@pytest.fixture
def fetches(monkeypatch):
    """Counts the copies that are alive, and poisons any that are older than the last two."""
    found, fill = Fetches(), block_swap._Copies._fill

    def noting(self, weights):
        found.note(self._copies)
        fill(self, weights)

    monkeypatch.setattr(block_swap._Copies, "_fill", noting)
    return found


class Gradients(dk.Callback):
    def before_update(self, run):
        weights = run.model.denoiser.named_parameters()
        self.last = {name: p.grad.cpu().clone() for name, p in weights if p.grad is not None}


def gradients(model, data, **options):
    dk.fit(model, data, callbacks=[seen := Gradients()], **OPTIONS | options)
    assert any(gradient.any() for gradient in seen.last.values())
    return seen.last


def assert_equal(first, second):
    assert_close(first, second, atol=0, rtol=0)


def lora_sit(block_swap=None, **options):
    base = tiny_sit(depth=6, width=32)
    return randomize_lora(dk.load(base, lora={"rank": 2}, block_swap=block_swap, **options))


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    tiny_pipeline("flux").save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name == "flux" else sweep) for name in PIPELINES],
)
def test_a_family_in_fp8_with_tread(family, fetches):
    results = []
    for swaps in (False, True):
        model = randomize_lora(dk.load(tiny_model(family), lora={"rank": 2}, dtype="fp8"))
        dk.load(model, block_swap=swaps * len(block_swap.swappable_weights(model)))
        options = {"addons": ["tread"] * model.has_tokens, "gradient_checkpointing": True}
        results.append(gradients(model, tiny_clips(2, 16, FRAMES.get(family)), **options))
    assert_equal(*results)
    assert fetches.most == 2


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2},  # and the other blocks are not checkpointed
        {"addons": ["sprint", "layersync", "dispersive"], "precision": "bf16"},
        {"addons": ["sra"], "ema": 0.5},
        {"objective": {"name": "dmd2", "critic_updates": 1}},
        pytest.param({"objective": {"name": "distill", "num_inference_steps": 2}}, marks=sweep),
        pytest.param({"compile": {"backend": "aot_eager", "fullgraph": True}}, marks=sweep),
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_a_method(options, fetches):
    assert_equal(*(gradients(lora_sit(count), tiny_table(4), **options) for count in (0, 4)))
    assert fetches.most == 2


@pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao; `make test-all` runs it")
def test_a_quantized_base(flux, fetches):
    models = [dk.load(flux, lora={"rank": 2}, quantize="int8", block_swap=n) for n in (0, 3)]
    assert_equal(*(gradients(randomize_lora(model), tiny_clips(2)) for model in models))
    assert fetches.most == 2 and models[0].sample(PROMPT) == models[1].sample(PROMPT)


@pytest.fixture
def nf4(flux, nf4_on_the_cpu):
    def load(count, dtype="fp32", nested=False, lora=None):
        config = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": {"fp32": "float32", "bf16": "bfloat16"}[dtype],
            "bnb_4bit_use_double_quant": nested,
        }
        options = {"quantize": config, "dtype": dtype, "block_swap": count}
        model = dk.load(flux, lora={"rank": 2} | (lora or {}), **options)
        assert type(model.blocks[-1].proj_mlp.weight).__name__ == "Params4bit"
        return randomize_lora(model)

    return load


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        ({"dtype": "bf16"}, {"gradient_checkpointing": True}),
        pytest.param({"nested": True}, {"addons": ["tread"]}, marks=sweep),
        pytest.param({}, {"precision": "bf16"}, marks=sweep),
        pytest.param({"lora": {"dora": True}}, {}, marks=sweep),
        pytest.param({}, {"compile": {"backend": "aot_eager"}}, marks=sweep),
    ],
    ids=str,
)
def test_an_nf4_base(nf4, loading, options, fetches):
    models = [nf4(count, **loading) for count in (0, 3)]
    assert_equal(*(gradients(model, tiny_clips(2), cpu=True, **options) for model in models))
    assert fetches.most == 2 and models[0].sample(PROMPT) == models[1].sample(PROMPT)
    with pytest.raises(dk.UserError, match="fullgraph"):
        gradients(models[1], tiny_clips(2), cpu=True, compile={"fullgraph": True})


def test_nf4_codes_are_given_transposed_as_older_bitsandbytes_needs(monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def matmul_before_0_50(x, codes, quant_state, bias):
        weight = bitsandbytes.functional.dequantize_4bit(codes, quant_state)
        return torch.nn.functional.linear(x, weight.t(), bias)

    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    expected = layer(x := torch.randn(2, 64))
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", matmul_before_0_50)
    assert_close(saving_linear(layer, x), expected)


@simulated
def test_an_nf4_base_leaves_the_device_to_the_encoders_and_swaps_its_scales(nf4, fetches, tmp_path):
    expected = gradients(nf4(0), tiny_clips(2), cpu=True, cache=tmp_path / "cpu")
    with spill_file() as spill:  # as `devices` sends it to each rank
        model = unpack(pack(nf4(3), spill))
    weights = set(model.denoiser.parameters())
    beside = []
    with simulated_gpu(sees_reruns=True) as gpu:

        def on_device():
            return {p for p in weights if any(map(gpu.holds, parts_of(p)))}

        model.to("cuda")  # where a real card has it from the start
        hosted = {p for block in swapped_blocks(model) for p in block.weights.values()}
        assert on_device() == weights - hosted
        assert all(gpu.holds(part) for p in on_device() for part in parts_of(p))

        for layer in (model.vae.module.encoder, model.pipeline.text_encoder_2):
            layer.register_forward_pre_hook(lambda *_: beside.append(len(on_device())))
        assert_equal(gradients(model, tiny_clips(2), cache=tmp_path / "card"), expected)
        assert set(beside) == {0} and fetches.most == 2 and not fetches.alive
        assert on_device() == weights - hosted


@sweep
def test_dora_and_a_controlnet(fetches):
    data = [row | {"control": row["image"].flip(-1)} for row in tiny_clips(2, 16)]
    for adapter in ({"lora": {"rank": 2, "dora": True}}, {"controlnet": True}):
        models = [dk.load(tiny_model("sd3"), block_swap=count, **adapter) for count in (0, 3)]
        rows = data if "controlnet" in adapter else tiny_clips(2, 16)
        assert_equal(*(gradients(model, rows) for model in models))
    assert fetches.most == 2


@pytest.mark.parametrize("stock_checkpointing", [False, True])
def test_a_plain_loop_with_two_passes_and_one_backward(stock_checkpointing, fetches):
    results = []
    for count in (0, 3):
        model = randomize_lora(tiny_model("flux", lora={"rank": 2}, block_swap=count))
        if count and stock_checkpointing:
            model.denoiser.enable_gradient_checkpointing()
        first, second = (model.forward(tiny_step(model, seed=seed)) for seed in (0, 1))
        (first * second).mean().backward()
        results.append([p.grad for p in model.denoiser.parameters() if p.requires_grad])
    assert_equal(*results)
    assert fetches.most == 2 and not fetches.alive


def test_each_block_is_fetched_once_a_pass_and_before_the_one_ahead_of_it_runs(fetches):
    model, seen = lora_sit(3), []
    for block in model.blocks:
        block.attn.register_forward_pre_hook(lambda *_: seen.append(len(fetches)))
    model.forward(tiny_step(model)).sum().backward()
    # Blocks 0 to 5, of which 1, 3 and 5 are swapped; then 5, which was kept, 3 and 1 again.
    assert seen == [1, 2, 2, 3, 3, 3, 4, 5, 5]


@simulated
def test_the_device_holds_all_but_the_swapped_matrices_and_is_never_waited_for(fetches):
    expected = gradients(plain := lora_sit(), tiny_table(4), cpu=True)
    model = lora_sit(4)
    hosted = [
        p.nbytes
        for number in (0, 2, 3, 5)
        for name, p in model.blocks[number].named_parameters()
        if p.ndim == 2 and "lora" not in name
    ]
    everything = sum(p.nbytes for p in [*model.denoiser.parameters(), *model.denoiser.buffers()])
    with simulated_gpu(sees_reruns=True) as gpu:
        model.denoiser.to("cuda")
        assert gpu.bytes == everything - sum(hosted) and len(gpu.pinned) == len(hosted)
        gpu.waits.clear()
        assert_equal(gradients(model, tiny_table(4)), expected)
        assert model.sample(PROMPT) == plain.sample(PROMPT)
        assert not [place for place in gpu.waits if "block_swap.py:_fill" in place]
        assert fetches.most == 2 and not fetches.alive

        dk.load(model, block_swap=0)
        assert all(map(gpu.holds, model.denoiser.parameters()))


@simulated
def test_a_cast_reaches_the_host_and_a_copy_swaps_its_own_blocks():
    model = lora_sit(2)
    with simulated_gpu() as gpu:
        twin = copy.deepcopy(model)
        twin.denoiser.to("cuda", torch.bfloat16)
        assert {p.dtype for p in twin.denoiser.parameters()} == {torch.bfloat16}
        assert not gpu.holds(twin.blocks[-1].attn.to_q.weight)
        assert {(p.dtype, p.is_cpu) for p in model.denoiser.parameters()} == {(torch.float32, True)}


def test_a_run_resumes_with_another_number_and_opens_with_its_own(flux, tmp_path):
    def train(count, out, **options):
        model = dk.load(flux, lora={"rank": 2}, block_swap=count)
        return dk.fit(model, tiny_clips(2), out=tmp_path / out, resume=True, **OPTIONS | options)

    plain = train(None, "plain")
    stopped = train(1, "swapped", callbacks=[Interrupt(1)])
    assert len(swapped_blocks(dk.load(stopped.out))) == 1
    run = train(3, "swapped")
    assert_equal(run.model.denoiser.state_dict(), plain.model.denoiser.state_dict())
    assert not (run.out / "final/base").exists()

    opened = dk.load(run.out)
    assert len(swapped_blocks(opened)) == 3 and not swapped_blocks(dk.load(run.out, block_swap=0))
    merged = dk.load(opened.save(tmp_path / "merged", "merged", samples=False))
    assert opened.sample(PROMPT) == plain.model.sample(PROMPT) and not swapped_blocks(merged)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return x + self.inner(x).tanh()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(1, 4, 1), torch.nn.Conv2d(4, 1, 1)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, t, condition):
        return self.last(torch.nn.Sequential(*self.blocks)(self.first(x)))


def test_a_network_of_your_own_resumes_with_another_number(tmp_path):
    for count, callbacks in [(3, [Interrupt(1)]), (0, [])]:
        model = dk.load(randomize(Network()), lora={"rank": 1}, block_swap=count)
        run = dk.fit(
            model, tiny_table(2), out=tmp_path, resume=True, callbacks=callbacks, **OPTIONS
        )
    assert run.step == 2


def test_two_processes(quick_ranks):
    models = [lora_sit(count) for count in (0, 4)]
    dk.fit(models[0], tiny_table(4), accumulate=2, cpu=True, **OPTIONS)
    dk.fit(models[1], tiny_table(4), devices=2, cpu=True, **OPTIONS)
    assert_close(*(model.denoiser.state_dict() for model in models))


def test_what_cannot_work_is_refused():
    for model, options, message in [
        (dk.load(tiny_sit(), block_swap=1), {}, "these would train"),
        (lora_sit(1), {"devices": 2, "parallel": "fsdp"}, "fsdp plan: model.block_swap"),
        (lora_sit(1), {"compile": {"mode": "reduce-overhead"}}, "CUDA graphs"),
    ]:
        with pytest.raises(dk.UserError, match=message):
            dk.fit(model, tiny_table(4), cpu=True, **OPTIONS | options)

    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = lora_sit()
    model.blocks[-1].ff[0].base_layer = bitsandbytes.nn.Linear8bitLt(
        32, 128, has_fp16_weights=False
    )
    with pytest.raises(dk.UserError, match="cannot release a Int8Params"):
        dk.load(model, block_swap=1)
    assert not swapped_blocks(model)


@simulated
def test_ddp_is_given_no_weight_that_stays_on_the_host(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = lora_sit(4)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with simulated_gpu() as gpu:
            strategy = DataParallel(torch.device("cuda"), Division(1, 1, 1, 1))
            with strategy.wrapping(strategy.place(model, []).denoiser) as ddp:
                assert all(map(gpu.holds, ddp._module_parameters))
                assert not all(map(gpu.holds, ddp.parameters()))
    finally:
        dist.destroy_process_group()
