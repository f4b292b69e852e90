"""Starts a run's processes, or joins those that torchrun or SLURM started."""

import atexit
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.seed import isolate_rng
from torch.nn.parallel import DistributedDataParallel

from cl_lightning.runs.config import Settings
from cl_lightning.runs.identity import differences, essence
from cl_lightning.tasks import loop
from cl_lightning.tasks.distributed import Ranks
from cl_lightning.utils.errors import InputError, SharedError, blame, some

PARENT = "CL_LIGHTNING_PARENT"  # the process id of the rank that starts a node's others
PATIENCE = timedelta(hours=6)  # a node with a warm feature cache waits for one with a cold one


def _is_under_srun() -> bool:
    """A batch script has SLURM's variables too, but is one process."""
    is_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    is_task = SLURMEnvironment.detect() and "SLURM_PROCID" in os.environ and not is_script
    return is_task and int(os.environ["SLURM_NTASKS"]) > 1


def layout() -> dict[str, int]:
    """Return the Trainer's `devices` and `num_nodes`, if a launcher has settled them."""
    if TorchElasticEnvironment.detect():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes, rest = divmod(int(os.environ["WORLD_SIZE"]), devices)
    elif _is_under_srun():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        devices, rest = divmod(int(os.environ["SLURM_NTASKS"]), nodes)
        rest += "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
        os.environ["SLURM_NTASKS_PER_NODE"] = str(devices)  # which Lightning insists on, and `srun -n` leaves out
    else:
        return {}
    if rest:
        raise InputError("Each node must run the same number of processes.")
    return {"devices": devices, "num_nodes": nodes}


def environment() -> Any:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    # Lightning's requeueing would save in the middle of an epoch, outside the run folder.
    return SLURMEnvironment(auto_requeue=False) if _is_under_srun() else LightningEnvironment()


def _mean_in_rank_order(count: int, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    parts = [torch.empty_like(bucket.buffer()) for _ in range(count)]
    work: Any = dist.all_gather(parts, bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: (done.wait(), sum(parts[1:], parts[0]) / count)[1])


class DdpTuning(Callback):
    """Spares each step a broadcast of the buffers, and makes three or more ranks on the CPU resume to the last bit.

    An all-reduce adds a gradient up in an order that depends on its place in DDP's buckets, and DDP rearranges those
    after a process's first step.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(model := trainer.strategy.model, DistributedDataParallel):
            model.broadcast_buffers = False  # they change between tasks alone, where `TaskModule` shares them
            if trainer.world_size > 2 and pl_module.device.type == "cpu":
                model.register_comm_hook(trainer.world_size, _mean_in_rank_order)


def _end_with(parent: int) -> None:
    """A killed rank cannot stop the ranks that it started, which would keep their devices."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


@atexit.register
def _disconnect() -> None:
    """Join gloo's threads. One that frees a tensor while Python shuts down aborts the process."""
    if dist.is_available() and dist.is_initialized() and dist.get_backend() == "gloo":
        gc.collect()  # DDP's wrapper holds the group too
        dist.destroy_process_group()


def _start(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    if not torch.cuda.is_available():  # Lightning sets this, and each optimizer step would search for NVIDIA's library
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    if (given := layout()) and trainer.world_size != (count := given["devices"] * given["num_nodes"]):
        raise InputError(
            f"The launcher started {count} processes, but --trainer.devices and --trainer.num_nodes make "
            f"{trainer.world_size}. Leave those settings out."
        )
    if isinstance(strategy, SingleDeviceStrategy):
        return
    if hasattr(sys, "ps1") and not given:  # Lightning starts the other ranks by running the script again
        raise InputError("Several devices need a script or the command line. In a notebook, use one.")
    if not loop.is_plain_ddp(strategy):
        raise InputError("--trainer.strategy must be auto or ddp: no other has been made to resume and to score.")
    loop.wait_at_least(strategy, PATIENCE)
    cluster: Any = strategy.cluster_environment
    if not cluster.creates_processes_externally:
        os.environ[PARENT] = str(os.getpid())
    elif isinstance(cluster, LightningEnvironment) and cluster.local_rank() and PARENT in os.environ:
        threading.Thread(target=_end_with, args=[int(os.environ[PARENT])], daemon=True).start()
    with blame("cannot start the ranks", ValueError, dist.DistError):
        strategy.launcher.launch(strategy.setup_environment)


@contextmanager
def own_random_state() -> Iterator[None]:
    """A run seeds the global generators, and later Trainers through a variable. Give a program its own state back."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    try:
        with isolate_rng(include_cuda=torch.cuda.is_initialized()):
            yield
    finally:
        os.environ.pop("PL_GLOBAL_SEED", None)
        os.environ.update({"PL_GLOBAL_SEED": seed} if seed else {})


@contextmanager
def launched(trainer: Trainer, settings: Settings) -> Iterator[Ranks]:
    """Connect the ranks ahead of the Trainer, so that they can check things together before it runs."""
    loop.leave_signals_alone(trainer)
    _start(trainer)
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with (ranks := Ranks.of(trainer)).together():
            if keys := differences(ranks.all_gather_object(own := essence(settings))[0], own):
                raise InputError(f"Ranks 0 and {ranks.rank} were started with other settings of {some(keys, 10)}.")
        with blame("bad --trainer setting", MisconfigurationException):
            yield ranks
    except SystemExit as exit:  # Lightning's answer to Ctrl-C, after which it ignores the next
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise exit.__context__ from None
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise SharedError("Another rank has stopped. The same command resumes from the last checkpoint.") from error
