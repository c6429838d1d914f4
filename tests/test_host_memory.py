"""Starts hash a base once, and the processes of one machine hold one copy of it.

Run as a script, this is each process of the `torchrun` test.
"""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import xxhash
from parallel_cases import TORCHRUN

import diffusion_kit as dk
from diffusion_kit.core.memory import digests
from diffusion_kit.core.memory.packing import pack, spill_file, unpack
from diffusion_kit.parallel.launch import launch
from diffusion_kit.tiny_pipelines import tiny_clips, tiny_pipeline
from diffusion_kit.train import results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is mapped")
SHORT = {"batch_size": 1, "cpu": True, "progress": False, "optimizer": {"name": "sgd", "lr": 0.1}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A Flux whose denoiser has 25 MB in bf16."""
    pipeline = tiny_pipeline("flux")
    config = pipeline.transformer.config
    wider = type(pipeline.transformer).from_config(config, num_attention_heads=44)
    pipeline.register_modules(transformer=wider)
    pipeline.text_encoder_2.resize_token_embeddings(1024, mean_resizing=False)
    folder = tmp_path_factory.mktemp("base")
    pipeline.to(torch.bfloat16).save_pretrained(folder)
    return folder


def size_of(model):
    return sum(p.nbytes for p in model.denoiser.parameters())


def unshared_bytes(tensors):
    """The memory under `tensors` that no file backs, by the system's count for each mapping."""
    sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
    total = 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, value = line.split()[:2]
        if not key.endswith(":"):
            start, end = (int(each, 16) for each in key.split("-"))
            held = sum(size for address, size in sizes.items() if start <= address < end)
        elif key == "Anonymous:":  # the heap has other things too
            total += min(held, 1024 * int(value))
    return total


def test_a_resume_and_its_export_hash_none_of_the_base(base, tmp_path, monkeypatch):
    hashed = []

    class Counting:
        def __getattr__(self, name):
            hashed.append(name)
            return getattr(xxhash, name)

        def xxh3_128_hexdigest(self, data):
            hashed.append(memoryview(data).nbytes)
            return xxhash.xxh3_128_hexdigest(data)

    monkeypatch.setattr(digests, "xxhash", Counting())
    monkeypatch.setenv("DIFFUSION_KIT_HOME", str(tmp_path / "home"))
    counts = []
    for steps in (1, 2):
        model = dk.load(base, lora={"rank": 1}, dtype="bf16")
        dk.fit(model, tiny_clips(2), steps=steps, out=tmp_path / "run", resume=True, **SHORT)
        was_widened = "xxh3_128" in hashed
        counts.append((sum(n for n in hashed if isinstance(n, int)) / size_of(model), was_widened))
        hashed.clear()
    (cold, cold_widened), (warm, warm_widened) = counts
    assert 1 <= cold < 1.2 and cold_widened
    assert warm < 0.2 and not warm_widened


class Look(dk.Callback):
    """Writes down what this process holds of the frozen weights, and what is in `temporary`."""

    def __init__(self, report, temporary):
        self.report, self.temporary = report, temporary

    def after_step(self, run):
        frozen = [p for p in run.model.denoiser.parameters() if not p.requires_grad]
        files = [file for file in self.temporary.rglob("*") if file.is_file()]
        facts = [unshared_bytes(frozen), sum(file.stat().st_size for file in files)]
        (self.report / f"{run.rank}.json").write_text(json.dumps(facts))


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])  # as in the files, and converted
def test_devices_share_the_callers_weights(dtype, base, tmp_path, monkeypatch, quick_ranks):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    model = dk.load(base, lora={"rank": 1}, dtype=dtype)
    look = Look(tmp_path, temporary)
    largest = max(model.text_encoder.module.parameters(), key=torch.numel)
    old_memory = weakref.ref(largest.untyped_storage())
    kept_meanwhile = []

    def launch(*arguments):
        returned = real_launch(*arguments)
        kept_meanwhile.append(old_memory() is not None)
        return returned

    real_launch = results.launch
    monkeypatch.setattr(results, "launch", launch)
    dk.fit(model, tiny_clips(2), steps=1, devices=2, callbacks=[look], **SHORT)
    assert kept_meanwhile == [dtype == "bf16"]  # what is mapped from a file stays where it is

    for rank in range(2):
        own, written = json.loads((tmp_path / f"{rank}.json").read_text())
        assert own < 0.1 * size_of(model) and written < 0.1 * size_of(model)
    frozen = [p for p in model.denoiser.parameters() if not p.requires_grad]
    assert unshared_bytes(frozen) < 0.1 * size_of(model)


def test_a_spill_needs_no_memfd_create_in_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # conda's Python has none
    weight = torch.randn(64, 64)
    with spill_file() as spill:
        assert os.readlink(spill).startswith("/memfd:")
        assert not os.get_inheritable(int(spill.name))
        assert torch.equal(unpack(pack(weight, spill)), weight)


def test_a_spill_on_disk_is_no_longer_mapped_when_it_is_deleted(tmp_path, monkeypatch, quick_ranks):
    @contextmanager
    def as_on_windows():
        spill = Path(tempfile.mkdtemp(dir=tmp_path), "spill")
        spill.touch()
        yield spill
        assert str(spill) not in Path("/proc/self/maps").read_text()

    monkeypatch.setattr("diffusion_kit.parallel.launch.spill_file", as_on_windows)
    monkeypatch.setattr("diffusion_kit.parallel.launch.IN_MEMORY", False)
    result = launch(lambda rank, send: {"weight": torch.ones(64, 64)}, 1, True, print, bool)
    assert result["weight"].sum() == 64 * 64


def files_under(tensors):
    """The inode of the file that each of `tensors` lies in, or 0."""
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [(range(*(int(end, 16) for end in m[0].split("-"))), int(m[4])) for m in mappings]
    return [next(inode for span, inode in spans if t.data_ptr() in span) for t in tensors]


def weights_of(model):
    return [*model.denoiser.parameters(), *model.text_encoder.module.parameters()]


def converted_weights_are_shared(base, rank):
    file = base / "transformer/diffusion_pytorch_model.safetensors"
    tokens = torch.tensor([[3, 4, 1]])
    for options in [
        {"lora": {"rank": 1}},  # widened to fp32
        {"lora": {"rank": 1}, "dtype": "fp8", "quantize_text": "int8"},
        {"from_files": file, "dtype": "fp16"},
        {"from_scratch": True},
    ]:
        if rank == 1:
            dist.barrier()  # so this one always takes, and the other does not wait for it
        model = dk.load(base, **options)
        if rank == 0:
            dist.barrier()
        assert model.pipeline.text_encoder_2(tokens, output_hidden_states=True).hidden_states

        large = [p for p in weights_of(model) if p.nbytes >= 4096]
        inodes = [None, None]
        dist.all_gather_object(inodes, files_under(large))
        assert inodes[0] == inodes[1] and all(inodes[0]), options
        assert unshared_bytes(large) == 0, options
        with patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):
            alone = dk.load(base, **options)
        torch.testing.assert_close(weights_of(model), weights_of(alone), atol=0, rtol=0)


def in_each_process(base, folder):
    rank = int(os.environ["RANK"])
    model = dk.load(base, dtype="bf16")
    loaded = unshared_bytes(model.denoiser.parameters()) / size_of(model)
    options = SHORT | {"steps": 1, "parallel": "fsdp"}
    run = dk.fit(model, tiny_clips(2), ema=0.5, out=folder / "run", **options)
    trained = [*model.denoiser.parameters(), *run.ema.weights.values()]
    exported = unshared_bytes(trained) / size_of(model)

    converted_weights_are_shared(base, rank)

    # The last row is one that only the second process keeps.
    other = dk.load(tiny_pipeline("flux"))
    other.denoiser.proj_out.weight.data[-1, 0] += rank
    with pytest.raises(dk.UserError, match="different weights"):
        dk.fit(other, tiny_clips(2), **options)
    (folder / f"{rank}.json").write_text(json.dumps([loaded, exported]))


@pytest.mark.slow
def test_fsdp_under_torchrun_holds_one_copy_on_a_machine(base, tmp_path):
    command = [*TORCHRUN, "--nproc-per-node=2", __file__, base, tmp_path]
    (temporary := tmp_path / "temporary").mkdir()
    variables = os.environ | {"TMPDIR": str(temporary)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=variables)
    assert done.returncode == 0, done.stderr[-5000:]
    assert not list(temporary.glob("diffusion-kit-*"))
    for rank in range(2):
        loaded, exported = json.loads((tmp_path / f"{rank}.json").read_text())
        assert loaded < 0.1 and exported < 0.1


if __name__ == "__main__":
    in_each_process(*map(Path, sys.argv[1:]))
