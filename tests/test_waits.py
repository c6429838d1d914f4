"""Logging makes no update wait for the device, which on a CPU shows as a read of what the weights gave."""

import pytest
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import diffusion_kit as dk
from diffusion_kit.testing import tiny_sit, tiny_table

READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__format__"}


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Derived(TorchDispatchMode):
    """Follows which tensors come from the weights. They are kept, so that no address is used twice."""

    def __init__(self, weights):
        super().__init__()
        self.known = {address(p): p for p in weights}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(isinstance(each, Tensor) and address(each) in self.known for each in tree_leaves([args, kwargs])):
            self.known |= {address(each): each for each in tree_leaves(result) if isinstance(each, Tensor)}
        return result


class Reads(TorchFunctionMode):
    def __init__(self, derived):
        super().__init__()
        self.derived, self.count = derived, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in READS and address(args[0]) in self.derived.known
        return function(*args, **kwargs or {})


class Counting(dk.Callback):
    """Counts from the third update on, past the checks that are made once, around the first."""

    def after_step(self, run):
        if run.step == 2:
            self.derived = Derived(run.model.denoiser.parameters()).__enter__()
            self.reads = Reads(self.derived).__enter__()
        if run.step == run.steps:
            self.reads.__exit__(None, None, None)
            self.derived.__exit__(None, None, None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"log": {"gradients": True}, "accumulate": 3, "clip_norm": 0.01, "ema": 0.9},
        {"optimizer": "muon", "addons": [dk.Contrastive(), dk.Dispersive(), dk.Tread(0.5, 1, 2)]},
    ],
    ids=["plain", "statistics", "addons"],
)
def test_an_update_reads_the_device_once(options, tmp_path):
    counting = Counting()
    dk.fit(tiny_sit(depth=4), tiny_table(8), steps=6, batch_size=4, callbacks=[counting], out=tmp_path, **options)
    assert counting.reads.count == 4
