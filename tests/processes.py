"""Runs commands in real processes, which start at once: they are forked from a server that has done the imports."""

import contextlib
import faulthandler
import functools
import itertools
import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

from cl_lightning.cli import main
from cl_lightning.data import cache
from cl_lightning.runs import folder
from cl_lightning.tasks import TaskModule
from cl_lightning.utils import signals, time_budget

PATIENCE = 120
CONTEXT = multiprocessing.get_context("forkserver")
PACKAGES = ("runs.verbs", "vim.module", "vim.scan.cpu", "kernels.int16", "data.datamodule")
CONTEXT.set_forkserver_preload(
    [*(f"cl_lightning.{name}" for name in PACKAGES), "torch._dynamo", "sklearn.datasets", "matplotlib.figure", "pytest"]
)


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def _before(target, nth, action):
    """Have `action` run before the `nth` call of `module:Class.method`."""
    place, _, name = target.rpartition("." if "." in target.partition(":")[2] else ":")
    owner, calls = pkgutil.resolve_name(place), itertools.count(1)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        if next(calls) == nth:
            action()
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def checksum(value):
    if isinstance(value, torch.Tensor):
        return zlib.crc32(value.detach().cpu().contiguous().numpy().tobytes())
    if isinstance(value, dict | list | tuple):
        return [checksum(each) for each in (value.values() if isinstance(value, dict) else value)]
    return value


def _demand_equal_ranks(module):
    states = [module.state_dict(), *(each.state_dict() for each in module.task_callbacks)]
    first, *others = module.ranks.all_gather_object(checksum(states))
    assert all(other == first for other in others), f"the ranks differ after task {module.task}"


def demand_backend(name):
    assert torch.distributed.get_backend() == name


def _run(work, environment, cwd, logs, fault):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY), number)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1) for number in (1, 2))
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)  # which shows where a rank hangs
    torch.set_num_threads(1)
    time_budget.EVERY_SECONDS = folder.WORK_PER_SAVE = cache.WRITE_EVERY_SECONDS = signals.SECONDS_TO_REPORT = 0
    TaskModule.on_validation_end = lambda module: _demand_equal_ranks(module)
    if fault:
        _before(*fault)
    work()


@contextlib.contextmanager
def reserved_port():
    """Yield a port that rank 0 can listen on, and that the system hands to no other test meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def as_torchrun(rank, ranks):
    return {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0, "RANK": rank, "LOCAL_RANK": rank} | dict.fromkeys(
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ranks
    )


def run_each(commands, environments, faults=None):
    """Run the commands at once, and return how each ended.

    A command is a list of arguments, or a function of a module that can be imported, which a test file cannot.
    `faults` maps a command's place to what `_before` takes. Every epoch is saved, and all ranks must hold the same
    weights and state after each task.
    """
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        started, address = [], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": stack.enter_context(reserved_port())}
        for place, (command, added) in enumerate(zip(commands, environments, strict=True)):
            logs = [Path(scratch, f"{place}.{stream}") for stream in ("out", "err")]
            for log in logs:
                log.touch()
            environment = {name: str(value) for name, value in (os.environ | address | added).items()}
            work = command if callable(command) else functools.partial(main, [*map(str, command)])
            arguments = work, environment, Path.cwd(), logs, (faults or {}).get(place)
            (process := CONTEXT.Process(target=_run, args=arguments)).start()
            stack.callback(process.kill)
            started.append((process, logs))
        for process, _ in started:
            process.join()
        return [Ended(process.exitcode, *(log.read_text() for log in logs)) for process, logs in started]


def run(command, ranks=1, faults=None, launcher=as_torchrun):
    """Run a command on ranks that talk by gloo."""
    return run_each([command] * ranks, [launcher(rank, ranks) if ranks > 1 else {} for rank in range(ranks)], faults)


def succeed(command, ranks=1, **options):
    ended = run(command, ranks, **options)
    assert [each.status for each in ended] == [0] * ranks, "\n".join(each.err for each in ended)
    return ended
