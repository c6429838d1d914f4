"""A notebook-first toolkit for diffusion training research.

This file is written by hand; the modules are exported from `nbs/`. The public names are listed in
`__init__.pyi`. They load on first use, because importing torch and diffusers takes seconds.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import lazy_loader

_load, _, __all__ = lazy_loader.attach_stub(__name__, __file__)

# diffusers imports bitsandbytes if it is installed. On some CPUs, that then warns that it lacks an
# optional kernel for 4-bit weights, which would be the first line of every command.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
    lambda record: "Failed to load CPU gemm_4bit_forward" not in record.getMessage()
)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Otherwise the garbage collector would search the libraries' new objects again and again."""
    if not gc.isenabled() or gc.get_freeze_count():  # the user has taken charge of it
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with the next line, this makes them old without a search
        gc.unfreeze()
        gc.enable()


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("diffusion-kit")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _collector_paused():
        globals()[name] = _load(name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
