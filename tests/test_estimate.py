"""`check --memory` against the allocator's own count in real runs, and `--card` against itself."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from other_pipelines import build
from torch.profiler import profile

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.config import override
from diffusion_kit.core.identity import plain_parts
from diffusion_kit.estimate import estimate, memory_report
from diffusion_kit.parallel.mesh import Division
from diffusion_kit.parallel.ranks import DataParallel
from diffusion_kit.sizing import activations
from diffusion_kit.sizing.needs import needs_of
from diffusion_kit.tiny_conditioned import tiny_conditioned
from diffusion_kit.tiny_pipelines import PIPELINES, tiny_clips, tiny_pipeline

FRAMES = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3}
SIT = {"name": "sit-nano", "depth": 8, "width": 64, "heads": 2, "patch_size": 2, "classes": 0}
sweep = pytest.mark.sweep


def allocated(profiler):
    """The most bytes that were allocated and not freed while `profiler` ran.

    The moments within a convolution or attention are left out, for the CPU's own workspaces.
    """
    everything = profiler.profiler.kineto_results.events()
    events = sorted((e.start_ns(), e.nbytes()) for e in everything if e.name() == "[memory]")
    times, sizes = torch.tensor(events).T
    totals = sizes.cumsum(0)
    for event in everything:
        if event.name().startswith(("aten::convolution", "aten::_scaled_dot_product")):
            within = ((event.start_ns() <= times) & (times <= event.end_ns())).nonzero()[:, 0]
            totals[within[:-1]] = 0
    return totals.max().item()


class Profiled(dk.Trainer):
    """Counts what the second micro-batch of an update allocates, when the gradients exist."""

    def accumulate(self, phase, micro_batches):
        super().accumulate(phase, micro_batches[:1])
        with profile(profile_memory=True) as profiler:
            super().accumulate(phase, micro_batches[1:])
        Profiled.peak = allocated(profiler)


def estimated_and_counted(model, size, frames=None, **options):
    options = {"batch_size": 4, "accumulate": 2, "steps": 1, "cpu": True} | options
    source = {"resolution": [size, size], "frames": frames}
    sizes = estimate({"model": model, "data": {"path": "unread"} | source} | options)
    rows = [row | {"caption": "a red fox " * 200} for row in tiny_clips(4, size, frames)]
    data = dk.source(rows, **source)  # whose captions are as long as any can be
    dk.fit(dk.load(**model), data, trainer=Profiled, progress=False, **options)
    return sizes["activations"], Profiled.peak


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_activations_of_a_sit(checkpointing):
    estimated, counted = estimated_and_counted(SIT, 32, gradient_checkpointing=checkpointing)
    assert estimated == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name == "flux" else sweep) for name in PIPELINES]
)
def test_the_activations_of_a_lora(family, tmp_path):
    tiny_pipeline(family).save_pretrained(tmp_path / "base")
    model = {"name": str(tmp_path / "base"), "lora": {"rank": 2}}
    options = {"gradient_checkpointing": True, "cache": str(tmp_path / "cache")}
    size = 16 if family == "latte" else 64
    estimated, counted = estimated_and_counted(model, size, FRAMES.get(family), **options)
    assert estimated == pytest.approx(counted, rel=0.1)


@sweep
def test_in_fp8_the_estimate_is_the_cpus_and_what_cuda_widens(monkeypatch, tmp_path):
    tiny_pipeline("flux").save_pretrained(tmp_path / "base")
    model = {"name": str(tmp_path / "base"), "lora": {"rank": 2}, "dtype": "fp8", "max_length": 8}
    config = {"model": model, "data": {"path": "unread", "resolution": 64}, "batch_size": 4}
    as_on_cuda = estimate(config)["activations"]
    for name in activations._FP32_ON_CUDA:
        overload = {"pow": ".Tensor_Scalar", "softmax": ".int"}.get(name, "")
        assert torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}{overload}", "AutocastCUDA"
        )
    monkeypatch.setattr(activations, "_FP32_ON_CUDA", set())
    estimated, counted = estimated_and_counted(model, 64, cache=str(tmp_path / "cache"))
    assert estimated == pytest.approx(counted, rel=0.05) and as_on_cuda > 1.1 * estimated


def frozen_bytes(model):
    frozen = [p for p in model.denoiser.parameters() if not p.requires_grad]
    states = [p.quant_state for p in frozen if hasattr(p, "quant_state")]
    scales = [tensor for state in states for tensor in (state.absmax, state.code)]
    return sum(part.nbytes for p in [*frozen, *scales] for part in plain_parts(p))


needs_torchao = pytest.mark.skipif(not find_spec("torchao"), reason="`make test-all` runs it")


@pytest.mark.parametrize("format", ["nf4", pytest.param("int8", marks=needs_torchao)])
@pytest.mark.parametrize("family", ["wan", pytest.param("flux", marks=sweep)])
def test_the_weights_of_a_quantized_base(family, format, nf4_on_the_cpu, tmp_path):
    tiny_pipeline(family).save_pretrained(tmp_path)
    model = {"name": str(tmp_path), "lora": {"rank": 2}, "dtype": "bf16", "quantize": format}
    sizes = estimate({"model": model, "data": "unread"})
    assert sizes["frozen weights"] == pytest.approx(frozen_bytes(dk.load(**model)), rel=0.001)


@sweep
@pytest.mark.parametrize("format", ["nf4", pytest.param("int8", marks=needs_torchao)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_activations_on_a_quantized_base(format, checkpointing, nf4_on_the_cpu, tmp_path):
    pipeline = tiny_pipeline("flux")
    stock = pipeline.transformer  # widened, until its weights matter beside its activations
    pipeline.register_modules(transformer=stock.from_config(stock.config, num_attention_heads=16))
    pipeline.save_pretrained(tmp_path / "base")
    model = {"name": str(tmp_path / "base"), "lora": {"rank": 2}, "max_length": 8}
    options = {"gradient_checkpointing": checkpointing, "cache": str(tmp_path / "cache")}
    estimated, counted = estimated_and_counted(model | {"quantize": format}, 16, **options)
    assert estimated == pytest.approx(counted, rel=0.1)


@sweep
def test_a_card_is_fitted_without_leaving_the_quantized_base(tmp_path):
    tiny_pipeline("flux").save_pretrained(tmp_path)
    model = {"name": str(tmp_path), "lora": {"rank": 2}, "quantize": "nf4", "dtype": "bf16"}
    config = {"model": model, "data": {"path": "unread", "resolution": 8}, "batch_size": 1}
    config |= {"cache": "cache", "gradient_checkpointing": True}
    assert list(memory_report(config, card=1e-6))[-1].split()[0] == "model.block_swap=4"
    with pytest.raises(dk.UserError, match="whichever is nearer"):
        estimate(config | {"model": model | {"quantize": {"quant_method": "bitsandbytes"}}})


@pytest.mark.parametrize(
    "name", ["Sana", *(pytest.param(n, marks=sweep) for n in ("CogVideoX", "Chroma", "Mochi"))]
)
def test_the_weights_of_a_pipeline_with_no_family(name, tmp_path):
    build(name).save_pretrained(tmp_path)
    model = {"name": str(tmp_path), "lora": {"rank": 2}, "dtype": "fp8"}
    config = {"model": model, "data": {"path": "unread", "resolution": 16}}
    sizes, real = estimate(config), dk.load(**model)
    trained = sum(p.nbytes for p in real.denoiser.parameters() if p.requires_grad)
    assert (sizes["frozen weights"], sizes["trained weights"]) == (frozen_bytes(real), trained)
    assert sizes["text encoders"] == sum(p.nbytes for p in real.text_encoder.module.parameters())
    with pytest.raises(dk.UserError, match="only by running the model"):
        list(memory_report(config, card=24))


def test_the_encoders_turn(tmp_path):
    tiny_pipeline("wan").save_pretrained(tmp_path)
    source = {"path": "unread", "resolution": 64, "frames": 9}
    sizes = estimate({"model": str(tmp_path), "data": source, "batch_size": 2})
    model = dk.load(tmp_path)
    with profile(profile_memory=True) as profiler:
        model.vae(torch.zeros(2, 3, 9, 64, 64), model.device)
    weights = [
        sum(p.nbytes for p in e.module.parameters()) for e in (model.vae, model.text_encoder)
    ]
    assert sizes["VAE"] == pytest.approx(weights[0] + allocated(profiler), rel=0.1)
    assert sizes["text encoders"] == weights[1]


def test_the_buffers_of_ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    config = {"model": SIT, "data": "unread"}
    assert "DDP's buffers" not in estimate(config) | estimate(
        config | {"devices": 2, "parallel": "fsdp"}
    )
    denoiser = dk.load(**SIT).denoiser
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        strategy = DataParallel(torch.device("cpu"), Division(1, 1, 1, 1))
        with strategy.wrapping(denoiser) as ddp:
            buckets = ddp.reducer._get_zeros_like_grad_buckets()
    finally:
        dist.destroy_process_group()
    buffers = estimate(config | {"devices": 2})["DDP's buffers"]
    assert not ddp.gradient_as_bucket_view  # so they are a second copy of the gradients
    assert buffers == pytest.approx(sum(each.buffer().nbytes for each in buckets), rel=0.01)


def test_swapped_blocks_leave_the_estimate_but_for_two():
    model = SIT | {"lora": {"rank": 2}}
    block = dk.load(**model).blocks[0]
    size = sum(p.nbytes for p in block.parameters() if p.ndim == 2 and not p.requires_grad)
    plain, swapped = (
        estimate({"model": model | {"block_swap": count}, "data": "unread"}) for count in (0, 5)
    )
    assert plain["frozen weights"] - swapped["frozen weights"] == 3 * size


def test_the_settings_for_a_card_fit_it_and_one_block_fewer_would_not():
    model = {"name": "sit-xl", "channels": 4, "patch_size": 2, "lora": {"rank": 4}, "depth": 8}
    config = {"model": model, "data": {"path": "unread", "resolution": 32}, "batch_size": 2}
    *_, verdict, settings = memory_report(config, card=0.18)
    *others, swap = settings.split()
    assert verdict.startswith("To fit") and set(others) == {
        "gradient_checkpointing=true",
        "model.dtype=fp8",
        "batch_size=1",
        "accumulate=2",
    }
    fewer = f"model.block_swap={int(swap.removeprefix('model.block_swap=')) - 1}"
    fitting, failing = (
        sum(needs_of(override(config, [*others, last])).training.values()) for last in (swap, fewer)
    )
    assert fitting <= 0.9 * 0.18e9 < failing


@sweep
def test_a_vae_that_is_too_large_for_the_card_is_tiled(tmp_path):
    tiny_pipeline("sd").save_pretrained(tmp_path)
    source = {"path": "unread", "resolution": 1024}
    config = {"model": {"name": str(tmp_path), "lora": {}}, "data": source, "cache": "cache"}
    config |= {"batch_size": 1, "gradient_checkpointing": True}
    whole, tiled = (
        needs_of(override(config, more)).encoders["VAE"] for more in ([], ["model.tile_vae=true"])
    )
    assert tiled < whole / 2
    assert "model.tile_vae=true" in list(memory_report(config, card=whole / 1e9))[-1]


def test_the_command(tmp_path):
    (file := tmp_path / "run.yaml").write_text("{model: sit-nano, data: unread, batch_size: 1}")

    def said(*arguments):
        return CliRunner().invoke(main, ["check", str(file), *arguments]).output

    assert "leaves out the activations" in said("--memory")
    assert "Give each source a `resolution`" in said("--card", "24")
    assert "as it is" in said("data.0.resolution=32", "--card", "24")
    assert "No settings were found" in said("data.0.resolution=32", "--card", "0.001")


def test_the_activations_of_an_editor(tmp_path):
    tiny_pipeline("flux_kontext").save_pretrained(tmp_path / "base")
    model = {"name": str(tmp_path / "base"), "lora": {"rank": 2}, "max_length": 8}
    options = {"batch_size": 2, "accumulate": 2, "steps": 1, "cache": str(tmp_path / "cache")}
    config = {"model": model, "data": {"path": "unread", "resolution": 64}} | options
    needs = needs_of(config)
    assert "1 reference" in needs.batch
    rows = [row | {"reference": row["image"]} for row in tiny_clips(4, 64)]
    dk.fit(dk.load(**model), rows, trainer=Profiled, progress=False, cpu=True, **options)
    assert needs.training["activations"] == pytest.approx(Profiled.peak, rel=0.1)


@sweep
@pytest.mark.parametrize("name", ["qwen_image_edit_plus", "flux2"])
def test_each_reference_that_the_data_names_is_counted(name, tmp_path):
    tiny_pipeline(name).save_pretrained(tmp_path)

    def needs(**columns):
        data = {"path": "unread", "resolution": 64, "columns": columns}
        model = {"name": str(tmp_path), "lora": {"rank": 2}}
        return needs_of({"model": model, "data": data, "cache": "cache"})

    one, two = needs(reference="a"), needs(reference="a", reference_2="b")
    assert one.training["activations"] < two.training["activations"]
    assert "2 reference" in two.batch


@sweep
def test_an_inpainter_keeps_its_vae_on_the_device(tmp_path):
    tiny_conditioned("flux_fill").save_pretrained(tmp_path)
    model = {"name": str(tmp_path), "lora": {"rank": 2}}
    needs = needs_of({"model": model, "data": {"path": "unread", "resolution": 16}, "cache": "c"})
    assert "VAE" in needs.training and "text encoders" not in needs.training
