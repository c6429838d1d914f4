"""Ranks that are forked from the tests' fork server, which spares each one its imports.

They are real processes, and run what `devices=N` runs. Only the way that they start differs.
"""

import os
from contextlib import AbstractContextManager

from diffusion_kit.parallel import launch


def _main(folder, environment):
    os.environ.update(environment)
    never_written, _ = os.pipe()  # a rank takes the end of its input for the end of its parent
    os.dup2(never_written, 0)
    launch._main(str(folder))


class ForkedRank(AbstractContextManager):
    """As much of a `subprocess.Popen` as `launch` uses."""

    def __init__(self, processes, folder, rank, count):
        for name in ("stdout", "stderr"):
            (folder / name).touch()
        arguments = (folder, launch._environment(rank, count))
        self.process = processes.Process(target=_main, args=arguments, daemon=True)
        self.process.start()
        self.terminate = self.process.terminate
        self.kill = self.process.kill

    def poll(self):
        return self.process.exitcode

    def __exit__(self, *_):
        self.process.join()
