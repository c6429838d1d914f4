"""A CUDA device that is only a label on CPU memory.

It refuses what CUDA refuses, such as an operation on tensors of two devices, and notes each line at
which the host would wait for the GPU. It sees torch's Python API, and so not the backward pass,
kernels, other processes, or a tensor that is given where a number belongs. Autocast follows the
CPU's rules. A copy on a side stream arrives only when something waits for it.
"""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakSet

import accelerate
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
MOVES = {"to", "cpu", "cuda", "type_as"}
# These give the host a value, or a tensor whose shape depends on values.
READS = {
    "item",
    "tolist",
    "equal",
    "allclose",
    "nonzero",
    "unique",
    "masked_select",
    "argwhere",
    "bincount",
}
READS |= {"__bool__", "__float__", "__int__", "__index__", "__format__", "__contains__"}
# These take tensors of any two devices, and their result lies where their first argument does.
LENIENT = {"__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as"}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def poison(tensor):
    """Make every value NaN, or -1 if it is whole, unseen by autograd."""
    storage_of(tensor).fill_(255)


class SideStream:
    def __init__(self, device):
        self.device = device
        self.queued = []  # the target and the source of each copy since the last event
        self.is_behind = True  # whether it could still write to memory that the main stream reads

    def wait_stream(self, stream):
        self.is_behind = False

    def record_event(self):
        event, self.queued, self.is_behind = self.queued, [], True
        return event


def wait_event(event):
    with torch._C.DisableTorchFunction():
        while event:
            target, source = event.pop()
            target.data.copy_(source.data)


class SimulatedGpu(TorchFunctionMode):
    def __init__(self, sees_reruns=False):
        super().__init__()
        self.sees_reruns = sees_reruns  # of checkpointed blocks, in the backward pass
        self.stream = None  # the side stream that is in use
        self.memory, self.pinned = WeakSet(), WeakSet()
        self.waits = []  # "package/.../file.py:function" for each
        self.sent = []  # the dtype and the number of values of each copy from the host

    def holds(self, tensor):
        return storage_of(tensor) in self.memory

    @property
    def bytes(self):
        """How much the device holds now."""
        return sum(storage.nbytes() for storage in self.memory)

    @contextmanager
    def on_stream(self, stream):
        self.stream = stream
        try:
            yield
        finally:
            self.stream = None

    def _queue(self, target, source):
        if self.stream.is_behind:
            raise RuntimeError("A side stream writes to memory that the main one may still read.")
        poison(target)
        self.stream.queued.append((target, source))
        return target

    def _backward(self, loss, retain_graph=False, **_):
        seed = torch.ones_like(loss)
        apply = BackwardCFunction.apply

        def with_labels(ctx, *gradients):  # which were made out of our sight
            return apply(ctx, *self._place(gradients) if self.holds(loss) else gradients)

        # `loss.backward()` would come back here.
        with self, patch.object(BackwardCFunction, "apply", with_labels):
            torch.autograd.graph._engine_run_backward(
                (loss,), (seed,), bool(retain_graph), False, (), True, accumulate_grad=True
            )

    def _place(self, result):
        self.memory.update(map(storage_of, tensors_in(result)))
        return result

    def _wait(self):
        frame = sys._getframe()
        while frame.f_globals["__name__"].partition(".")[0] in ("torch", __name__):
            frame = frame.f_back
        package = frame.f_globals["__name__"].partition(".")[0]
        self.waits.append(f"{package}/{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}")

    def _note_copy(self, source, to_gpu, non_blocking):
        if to_gpu:
            self.sent.append((source.dtype, source.numel()))
        if not (to_gpu and non_blocking and storage_of(source) in self.pinned):
            self._wait()

    def _move(self, name, tensor, args, kwargs):
        if name == "type_as":
            args = args[:1]
        options = {
            key: value for key, value in kwargs.items() if key not in ("copy", "memory_format")
        }
        if name in ("cpu", "cuda"):
            device, dtype, non_blocking = torch.device(name), None, options.get("non_blocking")
        elif args and isinstance(args[0], Tensor):
            device = CUDA if self.holds(args[0]) else args[0].device
            dtype, non_blocking = args[0].dtype, options.get("non_blocking")
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        to_gpu = self.holds(tensor) if device is None else device.type == "cuda"
        crosses = to_gpu != self.holds(tensor)
        if crosses:
            self._note_copy(tensor, to_gpu, non_blocking)
        result = Tensor.to(tensor, dtype=dtype, copy=crosses or kwargs.get("copy", False))
        return self._place(result) if to_gpu else result

    def _check_index(self, tensor, index):
        for part in tensors_in(index):
            if not self.holds(tensor) and self.holds(part) and part.ndim:
                raise RuntimeError("A tensor on the CPU is indexed by one on cuda:0.")
            is_read = self.holds(part) and (part.dtype == torch.bool or part.ndim == 0)
            is_sent = self.holds(tensor) and not self.holds(part) and part.ndim > 0
            if is_read or is_sent:
                self._wait()
        parts = index if isinstance(index, tuple) else (index,)
        if self.holds(tensor) and any(
            isinstance(part, list) for part in parts
        ):  # torch makes a tensor of it
            self._wait()

    def _compute(self, function, args, kwargs):
        name, given = function.__name__, tensors_in(args, kwargs)
        on_gpu = any(map(self.holds, given))
        asked = kwargs.get("device")
        left_behind = [tensor for tensor in given if tensor.numel() and not self.holds(tensor)]
        writes_to_cpu = name.endswith("_") and name[0] != "_" and given and not self.holds(given[0])
        takes_scalars = name != "stack" and not writes_to_cpu
        if on_gpu and any(tensor.ndim or not takes_scalars for tensor in left_behind):
            raise RuntimeError(f"{name} got tensors on both cuda:0 and the CPU.")
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("A tensor on cuda:0 cannot become a NumPy array.")
        if on_gpu and (name in READS or (name == "where" and len(args) == 1)):
            self._wait()
        if asked is not None and torch.device(asked).type != "meta":
            was_there, on_gpu = on_gpu, torch.device(asked).type == "cuda"
            kwargs = kwargs | {"device": "cpu"}
            if name == "as_tensor" and was_there != on_gpu:
                return self._move("to", function(*args, **kwargs), [asked], {})
        if on_gpu and name in ("tensor", "new_tensor"):
            self._wait()
        if on_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} got a generator of the CPU for a tensor on cuda:0.")
        result = function(*args, **kwargs)
        return self._place(result) if on_gpu else result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and self.holds(args[0]):
            labels = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return labels[attribute] if attribute in labels else self._place(function(*args))
        if name == "backward" and self.sees_reruns:
            return self._backward(*args, **kwargs)
        if name in MOVES:
            return self._move(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            if self.holds(args[0]):
                raise RuntimeError("A tensor on cuda:0 cannot be pinned.")
            result = args[0] if storage_of(args[0]) in self.pinned else args[0].clone()
            self.pinned.add(storage_of(result))
            return result
        if name in ("__getitem__", "__setitem__"):
            self._check_index(*args[:2])
            if self.holds(args[0]) and any(
                value.ndim and not self.holds(value) for value in tensors_in(args[2:])
            ):
                self._wait()
            result = function(*args)
            return self._place(result) if self.holds(args[0]) else result
        if name == "copy_" and self.holds(args[0]) != self.holds(args[1]):
            self._note_copy(args[1], self.holds(args[0]), kwargs.get("non_blocking"))
            if self.stream:
                return self._queue(*args[:2])
        if name in LENIENT or name in ("copy_", "_parse_to"):
            return function(*args, **kwargs)
        return self._compute(function, args, kwargs)


@contextmanager
def simulated_gpu(sees_reruns=False):
    """For the length of a block, `fit` trains on the simulated device."""
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__
    gpu = SimulatedGpu(sees_reruns)
    with ExitStack() as stack:
        for owner, name, value in [
            (
                accelerate.Accelerator,
                "device",
                torch.device("cuda"),
            ),  # with no index, as on one card
            (
                torch.autocast,
                "__init__",
                lambda self, device_type, *args, **kw: autocast(self, "cpu", *args, **kw),
            ),
            (
                torch.amp.GradScaler,
                "__init__",
                lambda self, device, *args, **kw: scaler(self, "cpu", *args, **kw),
            ),
            (torch.cuda, "Stream", SideStream),
            (torch.cuda, "stream", gpu.on_stream),
            (torch.cuda, "current_stream", lambda device: SimpleNamespace(wait_event=wait_event)),
            (torch.cuda, "get_rng_state", lambda device: None),
            (torch.cuda, "set_rng_state", lambda state, device: None),
            (torch.accelerator, "reset_peak_memory_stats", lambda device: None),
            (torch.accelerator, "max_memory_allocated", lambda device: 0),
            (torch.accelerator, "get_memory_info", lambda device: (2**40, 2**40)),
            (torch.accelerator, "memory_allocated", lambda device: 2**40),
            (torch.accelerator, "memory_reserved", lambda device: 2**40),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        if sees_reruns:  # a tensor is first saved out of our sight, where its device is the CPU
            checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
            stack.enter_context(patch.dict(checks, default=lambda x: {"shape": x.shape}))
        yield stack.enter_context(gpu)
