"""Every bundled method, at toy size and in real processes: on one rank and two, and killed on its way."""

import signal
from functools import partial

import processes
import pytest
import torch
import toys

from cl_lightning.cli import main

METHODS = ["base/hdsd.yaml", *toys.distinct_overlays()]
STEP = "cl_lightning.tasks:TaskModule.on_train_batch_end"
FUSION = "cl_lightning.tasks:TaskModule._broadcast_weights"  # as a task has begun, and as it has ended
SCORING = "cl_lightning.tasks:TaskModule.validation_step"
SAVING = "os:fsync"


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    """A task's last batch and its test images leave a rank nothing."""
    return toys.write_features(tmp_path_factory.mktemp("blobs"), train=[16, 17] * 3, test=[1, 0, 5, 2, 7, 4])


@pytest.fixture(scope="module")
def command(blobs, toy_clip, tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    photos = toys.write_images(root / "photos", list("abcdef"), 5)
    encoders = {name: toys.on_toy_encoders(name, root / name) for name in toys.ENCODER_OVERLAYS}

    def arguments(method, run):
        if method in toys.VIM_OVERLAYS:
            return toys.vim_arguments(run, *toys.PROTOCOL, "--data.batch_size=7", configs=[method])
        if method in encoders:
            return toys.fit_arguments(photos, run, configs=encoders[method])
        if method in toys.OVERLAYS and toys.encodes_texts(method):
            encoder = [f"--model.encoder.model={toy_clip}", "--model.encoder.precision=float32"]
            return toys.fit_arguments(photos, run, *encoder, configs=[method])
        given = toys.settings_of("base/hdsd", method)
        flags = [f"--{key}={value}" for key, value in toys.smaller(given).items()]
        if "model.head.class_path" not in given:
            flags += ["--model.milestones=[1,2]", f"--model.epochs={min(3, given.get('model.epochs', 3))}"]
        return toys.fit_arguments(blobs, run, *flags, configs=[method])

    return arguments


@pytest.fixture(scope="module", params=METHODS)
def undisturbed(request, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:  # an empty cache, as each test has
        patch.setenv("CL_LIGHTNING_CACHE", str(folder / "cache"))
        processes.succeed(command(request.param, run := folder / "run"))
    return request.param, run


def kill(at, nth, number):
    return {0: (at, nth, partial(signal.raise_signal, number))}


def stored(run):
    """All that a run has learnt and logged."""
    checkpoint = torch.load(run / "last.ckpt")
    parts = {key: checkpoint.get(key) for key in ("state_dict", "callbacks", "optimizer_states", "head")}
    return processes.checksum(parts), toys.results_of(run)["accuracy_matrix"], toys.curves(run)


def test_two_ranks_learn_what_one_does(undisturbed, command, run):
    method, alone = undisturbed
    processes.succeed(command(method, run), ranks=2)
    one, two = toys.results_of(alone), toys.results_of(run)
    assert (two["provenance"]["hardware"]["ranks"], two["test_counts"]) == (2, one["test_counts"])
    assert (two["accuracy_matrix"], two["provenance"]["exemplars"]) == (
        one["accuracy_matrix"],
        one["provenance"]["exemplars"],
    )
    losses = [[value for _, value in stored(each)[2].get("loss/total", ())] for each in (alone, run)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
    learnt = [toys.weights_of(each) for each in (alone, run)]
    for name, weight in learnt[0].items():  # not the largest gap: Adam magnifies the rounding of a gradient near zero
        assert (weight - learnt[1][name]).abs().quantile(0.9) < 1e-4, name


def test_a_killed_run_resumes_to_the_last_bit(undisturbed, command, run):
    method, whole = undisturbed
    kills = [(SAVING, 3, signal.SIGKILL), (SCORING, 2, signal.SIGTERM), (FUSION, 2, signal.SIGKILL)]
    for at, nth, number in [*kills, (STEP, 2 if "loss/total" in toys.curves(whole) else 1, signal.SIGINT)]:
        (ended,) = processes.run(command(method, run), faults=kill(at, nth, number))
        assert ended.status == -number, ended.err
        assert ended.err.endswith("interrupted. The same command resumes.\n") == (number != signal.SIGKILL)
    assert 0 < torch.load(run / "last.ckpt")["global_step"] < torch.load(whole / "last.ckpt")["global_step"]
    processes.succeed(command(method, run))
    assert stored(run) == stored(whole)
    assert not [*run.glob(".*.partial")]


@pytest.mark.parametrize(("epochs", "extra", "batch"), [(1, 0, 16), (1, 0, 100), (1, 1, 16), (2, 0, 16), (2, 1, 100)])
def test_a_run_resumes_from_every_epoch(epochs, extra, batch, command, tmp_path):
    flags = [f"--model.epochs={epochs}", f"--model.extra_epochs={extra}", f"--data.batch_size={batch}"]
    whole, broken = ([*command("base/hdsd", tmp_path / name), *flags] for name in "ab")
    processes.succeed(whole)
    fault = kill("cl_lightning.tasks:TaskModule.on_train_epoch_start", 2, signal.SIGKILL)
    statuses = [processes.run(broken, faults=fault)[0].status for _ in range(3 * (epochs + extra))]
    assert statuses == [-signal.SIGKILL] * (len(statuses) - 1) + [0]
    assert stored(tmp_path / "b") == stored(tmp_path / "a")


def test_a_run_that_accumulates_gradients_resumes_to_the_last_bit(command, tmp_path):
    whole, broken = ([*command("base/hdsd", tmp_path / x), "--trainer.accumulate_grad_batches=2"] for x in "ab")
    processes.succeed(whole)
    assert processes.run(broken, faults=kill(STEP, 11, signal.SIGKILL))[0].status == -signal.SIGKILL
    processes.succeed(broken)
    assert stored(tmp_path / "b") == stored(tmp_path / "a")


@pytest.mark.parametrize("method", ["base/hdsd.yaml", "xder.yaml"])
def test_three_ranks_resume_to_the_last_bit_when_one_is_killed(method, command, tmp_path):
    processes.succeed(command(method, tmp_path / "whole"), ranks=3)
    ended = processes.run(command(method, tmp_path / "broken"), 3, {1: kill(STEP, 10, signal.SIGKILL)[0]})
    assert [each.status for each in ended] == [1, -signal.SIGKILL, 1]
    assert ended[0].err.splitlines()[-1].startswith("cl-lightning: Another rank has stopped.")
    assert not any("Traceback" in each.err for each in ended)
    processes.succeed(command(method, tmp_path / "broken"), ranks=3)
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")


@pytest.mark.parametrize("method", METHODS)
def test_it_learns_in_bfloat16(method, command, run, device):
    main([*command(method, run), "--trainer.precision=bf16-mixed", f"--trainer.accelerator={device.type}"])
    assert len(toys.results_of(run)["accuracy_matrix"]) == 3
    assert all(weight.isfinite().all() for weight in toys.weights_of(run).values())
