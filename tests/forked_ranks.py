"""Ranks that are forked from the tests' fork server, which spares each one its imports.

They are real processes, and run what `devices=N` runs. Only the way that they start differs.
"""

import os
import socket
import sys
from contextlib import AbstractContextManager

from torch.multiprocessing import start_processes

from diffusion_kit.parallel import launch

# For the tests that need the launcher itself.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def run_group(processes, count, function, *arguments):
    """Call `function(rank, environment, *arguments)` in each of `count` processes, and wait.

    The environment is that which torchrun gives, but for the rank.
    """
    environment = dict(
        os.environ,
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(free_port()),
    )
    method = processes.get_start_method()
    start_processes(function, (environment, *arguments), count, start_method=method)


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
