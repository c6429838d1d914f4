"""What the tests' fork server imports, so that the processes forked from it need not."""

import gc

import IPython.core.magics  # noqa: F401
import matplotlib.pyplot  # noqa: F401
import nbdev.test  # noqa: F401

import diffusion_kit.config
import diffusion_kit.tiny_pipelines
import diffusion_kit.train.monitor.plot  # noqa: F401

gc.freeze()  # or each of them would search, and so copy, all of these objects
