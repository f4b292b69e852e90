"""Lightning's own callbacks and loggers."""

import csv
import json
from pathlib import Path

import processes
import pytest
import torch
import toys

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.utils.errors import InputError

EACH_TASK = {"class_path": "ModelCheckpoint", "init_args": {"save_top_k": -1, "filename": "{task:.0f}"}}


def with_callbacks(*callbacks):
    return f"--trainer.callbacks={json.dumps(callbacks)}"


@pytest.fixture
def photos(tmp_path):
    for seed, split in enumerate(("train", "test")):
        toys.write_images(tmp_path / "photos" / split, "abcdef", 4, seed=seed)
    return tmp_path / "photos"


@pytest.mark.parametrize(("method", "ranks"), [("base/hdsd", 1), ("base/hdsd", 2), ("deep_head", 1), ("er", 1)])
def test_model_checkpoint_keeps_a_model_for_each_task(method, ranks, photos, toy_clip, run):
    if method == "er":
        flags = [f"--data.root={photos}", "--data.benchmark=null", "--data.increment=2"]
        command = toys.vim_arguments(run, *flags, configs=[method])
    else:
        command = toys.fit_arguments(
            photos, run, f"--model.encoder.model={toy_clip}", "--model.encoder.precision=float32", configs=[method]
        )
    processes.succeed([*command, with_callbacks(EACH_TASK)], ranks)
    paths = sorted(run.glob("checkpoints/*"))
    assert [path.name for path in paths] == ["task=1.ckpt", "task=2.ckpt", "task=3.ckpt"]
    for path, row in zip(paths, toys.results_of(run)["accuracy_matrix"], strict=True):
        model = cl_lightning.load(path, "cpu")
        found = model.predict([photos / "test" / name for name in model.classes])
        right = [Path(each.path).parent.name == each.label for each in found]
        assert (len(right), 100 * sum(right) / len(right)) == (8 * len(row), pytest.approx(sum(row) / len(row)))
    with pytest.raises(SystemExit, match="can only predict and export"):
        main(["test", str(paths[0])])


def test_callbacks_can_monitor_scores_and_losses(features, run):
    worst = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "accuracy/seen", "mode": "min"}}
    lowest = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "loss/total", "dirpath": "lowest"}}
    toys.fit(features, run, with_callbacks(worst, lowest), "--trainer.log_every_n_steps=1")
    states = [state for key, state in torch.load(run / "last.ckpt")["callbacks"].items() if "ModelCheckpoint" in key]
    curves = {tag: dict(points) for tag, points in toys.curves(run).items()}
    expected = [min(curves[tag][step] for step in curves["accuracy/seen"]) for tag in ("accuracy/seen", "loss/total")]
    assert [state["best_model_score"].item() for state in states] == pytest.approx(expected)


def test_the_learning_rate_monitor_follows_each_tasks_optimizer_in_another_logger(features, run):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    flags = ["--model.milestones=[1,2]", "--model.lr=0.1", f"--trainer.logger={json.dumps(logger)}"]
    results = toys.fit(features, run, with_callbacks("LearningRateMonitor", EACH_TASK), *flags)
    assert len([*run.glob("checkpoints/*")]) == 3
    rows = list(csv.DictReader(next(Path("logs").rglob("metrics.csv")).read_text().splitlines()))
    rates, seen = ([float(row[key]) for row in rows if row[key]] for key in ("lr-Adam/pg1", "accuracy/seen"))
    assert (rates, seen[-1]) == (pytest.approx([0.1, 0.01, 0.001] * 3), pytest.approx(results["last"]))
    assert "model.lr: 0.1" in next(Path("logs").rglob("hparams.yaml")).read_text()


def test_the_learning_rate_monitor_sees_the_rate_of_each_of_vims_steps(run):
    monitor = {"class_path": "LearningRateMonitor", "init_args": {"logging_interval": "step"}}
    toys.fit_vim(run, with_callbacks(monitor), "--trainer.log_every_n_steps=1")
    monitored, used = ([rate for _, rate in toys.curves(run)[tag]] for tag in ("lr-AdamW", "lr/group_0"))
    assert (monitored, len({*used}) > 4) == (used, True)


def test_a_callback_that_needs_a_logger_finds_the_runs_own(features, run):
    stats = {"class_path": "DeviceStatsMonitor", "init_args": {"cpu_stats": False}}
    assert toys.fit(features, run, with_callbacks(stats))["last"] > 50
    with pytest.raises(SystemExit, match="no logger"):
        toys.fit(features, "other", with_callbacks("LearningRateMonitor"), "--trainer.logger=false")


def test_a_mechanisms_own_self_log_reaches_tensorboard(features, run):
    Path("own.py").write_text(
        "import cl_lightning.tasks\n"
        "class Own(cl_lightning.tasks.Mechanism):\n"
        "    def loss(self, module, step): return module.log('own', 7.0) or {}\n"
    )
    Path("own.yaml").write_text("mechanisms: {own: {class_path: own.Own}}")
    processes.succeed(toys.fit_arguments(features, run, "--trainer.log_every_n_steps=9", configs=["own.yaml"]))
    assert [value for _, value in toys.curves(run)["own"]] == [7.0] * 3


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ({"class_path": "EarlyStopping", "init_args": {"monitor": "loss/total"}}, "EarlyStopping cannot be used"),
        ({"class_path": "ModelCheckpoint", "init_args": {"dirpath": "run"}}, "could overwrite"),
        ({"class_path": "ModelCheckpoint", "init_args": {"save_weights_only": True}}, "would leave out the settings"),
        ({"class_path": "Timer"}, "cannot be stored"),
    ],
)
def test_callbacks_that_would_spoil_a_run_are_refused_in_one_line(callback, message, features, run):
    with pytest.raises(SystemExit, match=f"^[^\n]*{message}[^\n]*$"):
        toys.fit(features, run, with_callbacks(callback))
    assert not run.exists()


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_epoch_end"])
def test_a_callback_that_stops_the_trainer_leaves_no_results(hook, features):
    stopper = type(
        "Stopper",
        (cl_lightning.tasks.TaskCallback,),
        {hook: lambda _, trainer, *rest: setattr(trainer, "should_stop", True)},
    )
    with pytest.raises(InputError, match="has stopped the Trainer"):
        toys.train(features, stopper())
