import contextlib
import json
import resource
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import processes
import pytest
import torch
import toys
from filelock import FileLock

from cl_lightning.cli import main
from cl_lightning.runs import config, folder, verbs
from cl_lightning.tasks import TaskModule
from cl_lightning.utils import time_budget

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def _save_whatever_it_costs(monkeypatch):
    monkeypatch.setattr(folder, "WORK_PER_SAVE", 0)


def test_a_run_leaves_its_folder_and_ends_with_a_table(features, run, capsys):
    results = toys.fit(features, run, "--data.base_classes=3")
    assert {"config.yaml", "last.ckpt", "results.json"} < {path.name for path in run.iterdir()}
    assert (results["format_version"], results["task_sizes"], results["test_counts"]) == (1, [3, 2, 1], [30, 20, 10])
    assert [len(row) for row in results["accuracy_matrix"]] == [1, 2, 3]
    assert results["provenance"]["weights"] == toys.OPENAI
    assert {"split_hash", "exemplars", "versions", "hardware", "seconds"} < results["provenance"].keys()
    seen = [value for _, value in toys.curves(run)["accuracy/seen"]]
    assert (sum(seen) / 3, seen[-1]) == pytest.approx((results["avg"], results["last"]))
    assert all(toys.curves(run)[f"loss/{name}"] for name in ("total", "cross_entropy", "sparse", "centre"))
    shown = capsys.readouterr()
    assert f"Avg {results['avg']:.2f}   Last {results['last']:.2f}" in shown.out
    assert "Task 3/3" in shown.err


def test_the_seed_decides_the_run(features, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        toys.fit(features, tmp_path / name, f"--seed_everything={seed}")
    a, b, c = (toys.weights_of(tmp_path / name)["fmm.general"] for name in "abc")
    assert a.equal(b)
    assert not a.equal(c)


@pytest.mark.parametrize("overlay", [(), ("rapf",)])
@pytest.mark.parametrize(("batch_size", "step"), [(16, 4), (16, 9), (16, 13), (16, 26), (100, 3), (100, 5)])
def test_an_interrupted_run_resumes_to_the_same_weights(
    features, tmp_path, monkeypatch, overlay, batch_size, step, device
):
    flags = (f"--data.batch_size={batch_size}", "--model.milestones=[1,2]", f"--trainer.accelerator={device.type}")
    expected = toys.fit(features, tmp_path / "whole", *flags, configs=overlay)
    monkeypatch.setattr(time_budget, "EVERY_SECONDS", 0)
    training_step, steps = TaskModule.training_step, []

    def failing_once(module, batch, batch_index):
        steps.append(module.global_step)
        if len(steps) == step + 1:
            raise MemoryError
        return training_step(module, batch, batch_index)

    monkeypatch.setattr(TaskModule, "training_step", failing_once)
    with pytest.raises(MemoryError):
        toys.fit(features, tmp_path / "broken", *flags, configs=overlay)
    assert (
        toys.fit(features, tmp_path / "broken", *flags, configs=overlay)["accuracy_matrix"]
        == expected["accuracy_matrix"]
    )
    assert step - 3 < steps[step + 1] <= step
    torch.testing.assert_close(*(toys.weights_of(tmp_path / name) for name in ("whole", "broken")), rtol=0, atol=0)


def test_a_finished_run_prints_its_results_again(features, run, capsys, monkeypatch):
    results, shown = toys.fit(features, run), capsys.readouterr().out
    monkeypatch.setattr(TaskModule, "training_step", lambda module, batch: pytest.fail("it trained again"))
    assert (toys.fit(features.rename("moved"), run), capsys.readouterr().out) == (results, shown)


def test_other_settings_or_images_never_touch_a_run(features, run):
    toys.fit(features, run)
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(SystemExit, match=r"'model\.lr', 'mechanisms\.fusion\.quantile'"):
        toys.fit(features, run, "--model.lr=0.5", "--mechanisms.fusion.quantile=0.1")
    with pytest.raises(SystemExit, match="images have changed"):
        toys.fit(toys.write_features(features, train=21), run)
    other = toys.write_features(Path("other"), noise=0.6)
    for split in ("train.safetensors", "test.safetensors"):  # the same names, with other contents
        shutil.copy(other / split, toys.write_features(features))
        with pytest.raises(SystemExit, match=r"images have changed \(data\.root"):
            toys.fit(features, run)
    settings = config.load(["base/hdsd"])
    Path("turned.yaml").write_text(
        json.dumps(settings | {"mechanisms": dict(reversed(settings["mechanisms"].items()))})
    )
    with pytest.raises(SystemExit, match="order of mechanisms"):
        main([each.replace("base/hdsd", "turned") for each in toys.fit_arguments(features, run)])
    assert {path: path.read_bytes() for path in before} == before


def test_a_users_own_config_is_not_overwritten(features, run):
    run.mkdir()
    (run / "config.yaml").write_text("extends: digits.yaml")
    with pytest.raises(SystemExit, match="would overwrite"):
        toys.fit(features, run)
    with pytest.raises(SystemExit, match="not a checkpoint"):
        main(["test", str(run / "config.yaml")])


def test_a_run_folder_takes_one_run_at_a_time(features, run, monkeypatch):
    monkeypatch.setattr("cl_lightning.utils.files.LOCK_PATIENCE", 0)
    with FileLock(run / ".lock"), pytest.raises(SystemExit, match="Another run"):
        toys.fit(features, run)


def limit_files(size):
    """Writes past this size fail, as on a full disk."""
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_save_leaves_the_last_checkpoint_and_the_run_goes_on(features, run, ranks):
    command, fault = toys.fit_arguments(features, run), ("torch:save", 4, limit_files(9000))
    ended = processes.run(command, ranks, {0: fault})
    assert [each.status for each in ended] == [1] * ranks, ended
    assert ended[0].err.endswith("last.ckpt: [Errno 27] File too large\n")
    assert (torch.load(run / "last.ckpt", weights_only=True)["task"], [*run.glob(".*.partial")]) == (0, [])
    with pytest.raises(SystemExit, match="has not finished"):
        main(["test", str(run)])
    processes.succeed(command, ranks)


def test_a_run_killed_while_it_encodes_resumes_to_the_same_weights(toy_clip, tmp_path, monkeypatch):
    photos = toys.write_images(tmp_path / "photos", ["cat", "dog"], 100)
    flags = (f"--model.encoder.model={toy_clip}", "--model.encoder.precision=float32")  # which sets the batch size
    whole, broken = (toys.fit_arguments(photos, name, *flags) for name in "ab")
    processes.succeed(whole)
    monkeypatch.setenv("CL_LIGHTNING_CACHE", "cold")
    fault = ("cl_lightning.data.cache:FeatureCache.put", 205, partial(signal.raise_signal, signal.SIGKILL))
    assert processes.run(broken, faults={0: fault})[0].status == -signal.SIGKILL
    assert "/149 " in processes.succeed(broken)[0].err  # the thumbnails, the prompts and three batches of 17 were kept
    torch.testing.assert_close(toys.weights_of(Path("a")), toys.weights_of(Path("b")), rtol=0, atol=0)


def test_ctrl_c_reaches_a_program_that_runs_a_verb(features, run, monkeypatch):
    monkeypatch.setattr(TaskModule, "training_step", lambda module, batch: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        verbs.fit(config.load(["base/hdsd"]), "", [f"--data.root={features}", f"--run_dir={run}"])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_costly_saves_are_skipped_but_never_the_last(features, run, monkeypatch):
    save, tasks = torch.save, []
    monkeypatch.setattr(folder, "WORK_PER_SAVE", 1e9)
    monkeypatch.setattr(torch, "save", lambda state, path: (tasks.append(state["task"]), save(state, path)))
    toys.fit(features, run)
    assert tasks == [0, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [(toys.Trap(), "not a checkpoint"), ({"a": 1}, "not a checkpoint"), ({"format_version": 99}, "upgrade")],
)
def test_a_foreign_checkpoint_is_refused_and_runs_no_code(run, content, message):
    run.mkdir()
    torch.save(content, run / "last.ckpt")
    with pytest.raises(SystemExit, match=message):
        main(["test", str(run)])
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"trainer.callbacks": [{"class_path": "LambdaCallback", "init_args": {"on_test_start": "builtins.print"}}]},
        {"mechanisms": {"a": {"class_path": "this.Mechanism"}}},
        {"mechanisms": {"a": "this.Mechanism"}},
        {"model": {"init_args": {"encoder": "this.Encoder"}}},
        {"model": {"init_args": {"encoder.class_path": "this.Encoder"}}},
        {
            "model": {
                "init_args": {
                    "encoder": {
                        "class_path": "cl_lightning.encoders.Concatenation",
                        "init_args": {"encoders": ["this.Encoder"]},
                    }
                }
            }
        },
    ],
)
def test_a_checkpoints_settings_choose_nothing_to_import_or_call(change, features, run, capsys):
    toys.fit(features, run, configs=["simplecil"])
    checkpoint = torch.load(run / "last.ckpt")
    torch.save(checkpoint | {"settings": config.merge(checkpoint["settings"], change)}, run / "last.ckpt")
    with contextlib.nullcontext() if "trainer.callbacks" in change else pytest.raises(SystemExit):
        main(["test", str(run)])
    assert ("this" in sys.modules, "Trainer object" in capsys.readouterr().out) == (False, False)


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_a_run_of_each_format_version_still_opens(version, tmp_path):
    stored = shutil.copytree(STORED / version, tmp_path / "stored")
    metrics = verbs.test(stored / "run", [f"--data.root={features}" for features in stored.glob("features")])
    assert metrics.matrix[-1] == toys.results_of(stored / "run")["accuracy_matrix"][-1]
