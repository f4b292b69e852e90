"""Runs on several ranks, in real processes that talk by gloo."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import processes
import pytest
import torch
import toys
from safetensors.torch import load_file

from cl_lightning.runs import launch
from cl_lightning.utils.errors import InputError

MODULE = [sys.executable, "-m", "cl_lightning"]


@pytest.fixture
def photos(tmp_path):
    return toys.write_images(tmp_path / "photos", ["cat", "dog", "eel", "fox"], 5)


def one_error(ended):
    """Return the only message of ranks that have all failed."""
    assert [each.status for each in ended] == [1] * len(ended)
    assert [each.err for each in ended[1:]] == [""] * (len(ended) - 1)
    assert "Traceback" not in ended[0].err
    return ended[0].err.partition("cl-lightning: ")[2]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_499_images_are_scored_once_each(ranks, tmp_path, run):
    root = toys.write_features(tmp_path / "features", test=[83] * 5 + [84], noise=1.5)
    test = load_file(root / "test.safetensors")
    right = ((test["features"] @ test["text"].T).argmax(1) == test["labels"]).sum().item()
    ended = processes.succeed(toys.fit_arguments(root, run, configs=["zero_shot"]), ranks)
    results = toys.results_of(run)
    assert (results["test_counts"], results["last"]) == ([166, 166, 167], pytest.approx(100 * right / 499))
    assert ["Saved in" in each.out or bool(each.err) for each in ended] == [True] + [False] * (ranks - 1)
    assert len([*run.glob("events*")]) == 1
    again = processes.succeed(["test", run, "--trainer.accelerator=cpu"], ranks)
    assert f"Last {results['last']:.2f}   AA {results['aa']:.2f}\n" in again[0].out
    assert "on 499 test images" in again[0].out


def test_torchrun_joins_two_nodes_that_share_the_encoding_but_no_cache(photos, toy_clip, run, tmp_path):
    arguments = partial(toys.fit_arguments, photos, configs=["deep_head"])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={os.environ['MASTER_PORT']}"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", *MODULE[1:], *arguments(run), f"--model.encoder.model={toy_clip}"],
            env=os.environ | {"CL_LIGHTNING_CACHE": f"cache{node}", "OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in (0, 1)
    ]
    try:
        logs = [node.communicate(timeout=120)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], logs
    assert [re.findall(r"Encoding: 100%.*?/(\d+)", log)[-1] for log in logs] == ["10", "10"]
    processes.succeed([*arguments(alone := tmp_path / "alone"), f"--model.encoder.model={toy_clip}"])
    assert toys.results_of(run)["provenance"]["hardware"]["ranks"] == 2
    torch.testing.assert_close(*(toys.weights_of(each) for each in (run, alone)))


@pytest.mark.parametrize(("number", "statuses"), [(signal.SIGKILL, [-9]), (signal.SIGTERM, [143, -15])])
def test_a_signal_ends_a_rank_that_waits_and_the_busy_rank_that_it_started(number, statuses, features, run):
    """Rank 0 exits with 143 if it is waiting already, as it nearly always is, and else ends by the signal itself."""
    Path("busy.py").write_text(
        "import time, cl_lightning.tasks\n"
        "class Busy(cl_lightning.tasks.Mechanism):\n"
        "    def on_build(self, module):\n"
        "        if module.ranks.rank: time.sleep(0.5), open('busy', 'w'), time.sleep(60)\n"
    )
    command = [*MODULE, *toys.fit_arguments(features, run, "--trainer.devices=2", "--mechanisms.busy=busy.Busy")]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        while not Path("busy").exists():
            assert process.poll() is None
            time.sleep(0.1)
    finally:
        process.send_signal(number)
    log = process.communicate(timeout=30)[1]  # which waits for all that hold the pipe
    assert process.returncode in statuses
    assert ("Traceback" in log, "interrupted" in log) == (False, number == signal.SIGTERM)


def as_node(rank, ranks):
    """A rank on each of several nodes, which are all this machine. NCCL lets ranks share a GPU only across hosts."""
    placed = processes.as_torchrun(rank, ranks) | {"GROUP_RANK": rank, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    return placed | {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


@pytest.mark.parametrize(("backbone", "precision"), [("clip", "32-true"), ("vim", "bf16-mixed")])
@pytest.mark.parametrize("layout", ["one rank", "two ranks on one device", "two devices"])
def test_ddp_fits_and_scores_on_the_devices_own_backend(layout, backbone, precision, photos, toy_clip, run, device):
    """That is NCCL on CUDA, and gloo on the CPU. `processes` checks that all ranks end each task in the same state."""
    if layout == "two devices" and device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    clip = toys.fit_arguments(photos, run, f"--model.encoder.model={toy_clip}")
    vim = toys.vim_arguments(run, "--model.epochs=1", configs=["xder", "ewc", "inf_ssm"])
    flags = [f"--trainer.accelerator={device.type}", f"--trainer.precision={precision}", "--trainer.strategy=ddp"]
    ranks, launcher = 1 if layout == "one rank" else 2, processes.as_torchrun if layout == "two devices" else as_node
    backend = partial(processes.demand_backend, "nccl" if device.type == "cuda" else "gloo")
    faults = {0: ("cl_lightning.tasks:TaskModule.validation_step", 1, backend)}
    processes.succeed([*(clip if backbone == "clip" else vim), *flags], ranks, launcher=launcher, faults=faults)
    results = toys.results_of(run)
    assert results["provenance"]["hardware"]["ranks"] == ranks
    again = processes.succeed(["test", run, *flags], ranks, launcher=launcher, faults=faults)
    assert f"Last {results['last']:.2f}   AA {results['aa']:.2f}\n" in again[0].out


def as_srun(rank, ranks):
    """`srun -n RANKS`, in a batch script."""
    numbers = {"NTASKS": ranks, "NNODES": 1, "NODEID": 0, "PROCID": rank, "LOCALID": rank, "JOB_ID": 7, "STEP_ID": 0}
    return {"ENVIRONMENT": "BATCH"} | {f"SLURM_{name}": number for name, number in numbers.items()}


def test_slurm_settles_the_ranks_and_no_stray_checkpoint_is_resumed(features, run):
    Path("hpc_ckpt_1.ckpt").write_text("of another project")
    processes.succeed(toys.fit_arguments(features, run), ranks=2, launcher=as_srun)
    assert toys.results_of(run)["provenance"]["hardware"]["ranks"] == 2


def test_a_batch_script_is_one_process_and_nodes_must_be_even(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in as_srun(0, 3).items()})
    assert launch.layout() == {"devices": 3, "num_nodes": 1}
    os.environ["SLURM_NNODES"] = "2"
    with pytest.raises(InputError, match="same number of processes"):
        launch.layout()
    del os.environ["SLURM_STEP_ID"]
    assert (launch.layout(), launch.environment().creates_processes_externally) == ({}, False)


def test_ranks_encode_what_one_does_even_with_no_image_of_their_own(toy_clip, tmp_path, monkeypatch):
    root = toys.write_images(tmp_path / "two", ["cat"], 2)
    for ranks in (1, 3):
        monkeypatch.setenv("CL_LIGHTNING_CACHE", f"cache{ranks}")
        flags = [f"--data.root={root}", f"--model.encoder.model={toy_clip}", "--trainer.accelerator=cpu"]
        processes.succeed(["encode", "--config=folder", f"--out={ranks}", *flags], ranks)
    for split in ("train.safetensors", "test.safetensors"):
        torch.testing.assert_close(load_file(f"3/{split}"), load_file(f"1/{split}"), rtol=0, atol=0)


@pytest.mark.parametrize("backbone", ["clip", "vim"])
def test_all_ranks_unreadable_images_are_listed_once(backbone, photos, toy_clip, run):
    for number in range(5):
        (photos / "dog" / f"{number}.jpg").write_text(f"no image {number}")
    clip = toys.fit_arguments(photos, run, f"--model.encoder.model={toy_clip}")
    vim = toys.vim_arguments(run, f"--data.root={photos}", "--data.benchmark=null")
    assert one_error(processes.run(clip if backbone == "clip" else vim, ranks=2)).count(": not an image") == 5
    assert not run.exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.root=absent", "is not a folder"),
        ("--data.root=fewer", "do not all have the same images"),
        ("--seed_everything=1", "other settings of 'seed_everything'"),
    ],
)
def test_a_fault_on_one_rank_stops_all_with_one_line(flag, message, features, run):
    toys.write_features(Path("fewer"), train=19)
    command = toys.fit_arguments(features, run)
    ended = processes.run_each([command, [*command, flag]], [processes.as_torchrun(rank, 2) for rank in (0, 1)])
    assert message in one_error(ended)
    assert len(ended[0].err.splitlines()) == 1


@pytest.mark.parametrize("other", ["images", "weights"])
def test_nodes_that_differ_encode_nothing(other, photos, toy_clip, tmp_path):
    command = ["encode", "--config=folder", "--out=out", f"--data.root={photos}", f"--model.encoder.model={toy_clip}"]
    command.append("--trainer.accelerator=cpu")
    flags = {
        "images": f"--data.root={toys.write_images(tmp_path / 'fewer', ['cat', 'dog', 'eel', 'fox'], 4)}",
        "weights": f"--model.encoder.model={toys.write_clip(tmp_path / 'other', seed=1)}",
    }
    ended = processes.run_each([command, [*command, flags[other]]], [processes.as_torchrun(n, 2) for n in (0, 1)])
    assert f"do not all have the same {other}" in one_error(ended)
    assert not Path("out").exists()


def test_a_run_resumes_with_another_number_of_ranks_if_all_see_its_checkpoint(features, run, tmp_path):
    command, step = toys.fit_arguments(features, run), "cl_lightning.tasks:TaskModule.training_step"
    processes.run(command, faults={0: (step, 14, partial(signal.raise_signal, signal.SIGKILL))})
    apart = processes.run_each(
        [command, toys.fit_arguments(features, "own_disk")], [processes.as_torchrun(rank, 2) for rank in (0, 1)]
    )
    assert "Copy rank 0's" in one_error(apart)
    processes.succeed(command, ranks=2)
    toys.fit(features, tmp_path / "whole")
    torch.testing.assert_close(toys.weights_of(run), toys.weights_of(tmp_path / "whole"), atol=1e-4, rtol=0)


def test_a_mechanism_that_draws_on_each_rank_leaves_them_equal(features, run, monkeypatch):
    Path("noisy.py").write_text(
        "import torch, cl_lightning.tasks\n"
        "class Noise(cl_lightning.tasks.Mechanism):\n"
        "    def on_task_end(self, module): module.fmm.general.add_(0.01 * torch.randn_like(module.fmm.general))\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    processes.succeed(toys.fit_arguments(features, run, "--mechanisms.noise=noisy.Noise"), ranks=2)


def test_one_ranks_infinite_loss_stops_all(features, run, monkeypatch):
    Path("poison.py").write_text(
        "import torch, cl_lightning.tasks\n"
        "class Poison(cl_lightning.tasks.Mechanism):\n"
        "    def loss(self, module, step):\n"
        "        return {'poison': 1 / torch.tensor(float((module.task, module.ranks.rank) != (1, 1)))}\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    ended = processes.run(toys.fit_arguments(features, run, "--mechanisms.poison=poison.Poison"), ranks=2)
    assert "The loss is inf in epoch 1 of task 2" in one_error(ended)
    assert torch.load(run / "last.ckpt")["task"] == 0


def test_settings_that_contradict_the_launcher_are_refused(features, run):
    (ended,) = processes.run_each(
        [toys.fit_arguments(features, run, "--trainer.devices=1")], [processes.as_torchrun(0, 2)]
    )
    assert "started 2 processes" in ended.err
    with pytest.raises(SystemExit, match="must be auto or ddp"):
        toys.fit(features, run, "--trainer.strategy=ddp_spawn")
