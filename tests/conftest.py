import gc
import multiprocessing
import os
from functools import partial
from tempfile import TemporaryDirectory

import pytest
import torch


def pytest_configure(config):
    """Keep the tests' notes out of the user's own folder."""
    home = TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    os.environ["DIFFUSION_KIT_HOME"] = home.name


def pytest_collection_finish():
    gc.freeze()  # or every full collection would search all that the tests have imported


@pytest.fixture(scope="session")
def processes():
    """Starts processes by forking one that has paid for the imports and run nothing."""
    if torch.cuda.is_available():  # those imports touch CUDA, which a fork then cannot use
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded", "pytest"])
    return context


@pytest.fixture
def quick_ranks(processes, monkeypatch):
    """Makes `devices=N` start its processes from `processes`."""
    from forked_ranks import ForkedRank

    monkeypatch.setattr("diffusion_kit.parallel.launch._start", partial(ForkedRank, processes))


@pytest.fixture
def nf4_on_the_cpu(monkeypatch):
    """Lets `quantize="nf4"` load, with bitsandbytes' CPU kernels standing in for a GPU's."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer as Quantizer

    monkeypatch.setattr("diffusion_kit.models.quantize._require_gpu", lambda: None)
    monkeypatch.setattr(Quantizer, "validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(Quantizer, "update_device_map", lambda *args: {"": "cpu"})
    # No repacking for the CPU, which only newer versions do.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False, raising=False)
