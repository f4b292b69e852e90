import json
from pathlib import Path

import pytest
import torch
import toys
import yaml
from safetensors.torch import load_file

from cl_lightning.cli import main
from cl_lightning.data.classes import Benchmark
from cl_lightning.runs import config
from cl_lightning.runs.experiment import Experiment
from cl_lightning.utils.errors import InputError

OVERLAYS = [name for name in toys.CLIP_OVERLAYS if not toys.encodes_texts(name)]  # heads/test_clip_heads.py runs those
EXPERIMENTS = [name for name in config.bundled() if name not in (*toys.OVERLAYS, "folder.yaml")]


def resolve(*names, flags=()):
    return config.flatten(Experiment("fit", config.load(names), flags).resolved)


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """Each benchmark's folder layout, with a few JPEGs a class."""
    roots = {name: tmp_path_factory.mktemp(name) for name in ("cifar100", "imnet100", "imnetr", "caltech256")}
    for split in ("train", "val"):
        toys.write_images(roots["cifar100"] / split, Benchmark.load("cifar100").names, 1)
        toys.write_images(roots["imnet100"] / split, Benchmark.load("imagenet100").ids, 1, suffix=".JPEG")
    toys.write_images(roots["imnetr"], Benchmark.load("imagenet_r").ids, 2)
    toys.write_images(roots["caltech256"], [f"{number:03}.thing-{number}" for number in range(1, 258)], 2)
    return roots


@pytest.mark.parametrize(
    ("name", "key"), [("digits", "model.encoder.image_size"), ("vim_imnetr_5tasks", "model.augmentation.policy")]
)
def test_null_reaches_a_class_inside_a_class_and_changes_nothing_else(name, key):
    before = resolve(name)
    assert before[key] is not None
    for flags in ([f"--{key}", "null"], [f"--{key}=null"]):
        assert resolve(name, flags=flags) == before | {key: None}


def test_the_papers_fifteen_settings_are_bundled():
    small, large = "b0inc5 b0inc10 b0inc20 b50inc5 b50inc10", "b0inc10 b0inc20 b0inc40 b100inc10 b100inc20"
    pairs = (("cifar100", small), ("imnet100", small), ("imnetr", large))
    assert {f"{data}_{setting}.yaml" for data, settings in pairs for setting in settings.split()} < set(EXPERIMENTS)


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if not name.startswith("vim_")])
def test_every_clip_experiment_runs(name, trees, toy_clip, run):
    data, _, setting = Path(name).stem.partition("_b")
    flags = [f"--data.root={trees[data]}"] if setting else ["--data.images_per_class=3"]
    flags += ["--model.epochs=1", "--model.extra_epochs=0", "--mechanisms.replay.samples=50"]
    main(["fit", "--config", name, f"--model.encoder.model={toy_clip}", f"--run_dir={run}", *flags])
    results = toys.results_of(run)
    base, increment = map(int, setting.split("inc")) if setting else (0, 2)
    classes = {"imnetr": 200, "digits": 10}.get(data, 100)
    assert results["task_sizes"] == [base] * bool(base) + [increment] * ((classes - base) // increment)
    assert len(results["accuracy_matrix"]) == len(results["task_sizes"])


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name.startswith("vim_")])
def test_every_vim_experiment_runs(name, trees, run):
    data = next((data for data in trees if data in name), None)
    flags = [f"--data.root={trees[data]}"] if data else ["--data.images_per_class=3"]
    flags += ["--model.pretrained=null", "--model.width=8", "--model.depth=1", "--model.image_size=32"]
    main(["fit", "--config", name, "--model.epochs=1", f"--run_dir={run}", *flags])
    results, tasks = toys.results_of(run), 10 if "10tasks" in name else 5
    assert results["task_sizes"] == [{"imnetr": 200, "caltech256": 250, None: 10}.get(data, 100) // tasks] * tasks
    first = {"imnetr": "goldfish", "caltech256": "thing-1", "cifar100": "apple", None: "zero"}[data]
    assert (results["classes"][0], len(results["accuracy_matrix"])) == (first, tasks)


@pytest.mark.parametrize(
    ("data", "rates", "weights"),
    [
        ("imnetr", [5e-4, 1e-4, 1e-5, 0.25], {5: 1e6, 10: 2.5e5}),
        ("cifar100", [1e-5, 1e-6, 1e-7, 0.5], {5: 2e5, 10: 3e4}),
        ("caltech256", [1e-4, 1e-5, 1e-5, 0.5], {5: 2.5e6, 10: 2.5e6}),
    ],
)
def test_the_vim_configs_have_the_authors_protocol_also_on_top_of_a_baseline(data, rates, weights):
    for tasks, weight in weights.items():
        settings = resolve(f"vim_{data}_{tasks}tasks", "er", "inf_ssm")
        assert [settings[f"model.{key}"] for key in ("lr", "warmup_lr", "min_lr", "lr_scale")] == rates
        assert [settings[f"mechanisms.inf_ssm.{key}"] for key in ("kind", "weight")] == ["trace", weight]
        keys = ("model.pretrained", "model.width", "model.epochs", "data.batch_size", "data.selection_share")
        assert [settings[key] for key in keys] == ["official", 384, 40, 128, 0.1]


@pytest.mark.parametrize("name", OVERLAYS)
def test_every_overlay_runs_and_changes_what_is_learnt(name, features, tmp_path):
    toys.fit(features, tmp_path / "plain")
    flags = [f"--{key}={value}" for key, value in toys.smaller(toys.settings_of("base/hdsd", name)).items()]
    toys.fit(features, tmp_path / "overlaid", *flags, configs=[name])
    plain, overlaid = (
        torch.cat([x.flatten() for x in toys.weights_of(tmp_path / run).values()]) for run in ("plain", "overlaid")
    )
    assert overlaid.isfinite().all()
    assert not overlaid.equal(plain)


def test_a_head_and_an_encoder_combine_in_either_order_and_keep_the_experiments_prompt():
    settings = resolve("digits", "simplecil", "dinov2_s")
    assert settings == resolve("digits", "dinov2_s", "simplecil")
    assert (settings["model.prompt"], settings["model.encoder.image_size"]) == ("digit {name}", 224)
    assert resolve("digits", "deep_head")["model.encoder.image_size"] == 64
    assert resolve("folder", "ranpac")["model.learn_held_out"]


def test_zero_shot_is_the_nearest_prompt(features, run):
    test = load_file(features / "test.safetensors")
    expected = 100 * ((test["features"] @ test["text"].T).argmax(1) == test["labels"]).double().mean().item()
    assert toys.fit(features, run, configs=["zero_shot"])["last"] == pytest.approx(expected)


@pytest.mark.parametrize(("name", "epochs", "extra", "offset"), [("cifar100", 25, 2, 0.6), ("imnetr", 15, 0, 0.7)])
def test_as_printed_has_the_papers_constants(name, epochs, extra, offset):
    printed = {
        "model.alphas": [1, 0.5, 0.5],
        "model.lr": 0.001,
        "model.hierarchical_lr": 0.01,
        "model.milestones": [4, 10],
        "model.epochs": epochs,
        "model.extra_epochs": extra,
        "mechanisms.replay.samples": 2000,
        "mechanisms.prior": None,
        "mechanisms.fusion.offset": offset,
        "mechanisms.fusion.quantile": 0.9,
        "mechanisms.hlm.base": 10,
        "mechanisms.hlm.classes_per_rank": None,
        "mechanisms.sparse.weight": 0.01,
        "mechanisms.sparse.beta": 0.0005,
        "mechanisms.centre.weight": 0.1,
        "mechanisms.centre.xi": 0.2,
    }
    settings = resolve(f"{name}_b0inc10", "hdsd_as_printed")
    assert {key: settings[key] for key in printed} == printed


def test_an_overlay_takes_each_benchmarks_own_constants():
    found = [resolve(f"{name}_b0inc10", "rapf") for name in ("cifar100", "imnet100", "imnetr")]
    assert [each["mechanisms.fusion.offset"] for each in found] == [0.6, 0.5, 0.7]
    assert [each["mechanisms.replay.shrink"] for each in found] == [False, False, True]


def test_a_users_config_extends_a_bundled_one_and_flags_win():
    text = "\ufeffextends: digits.yaml \r\n\r\nmodel: {lr: 3e-4}\r\n"
    text += "mechanisms:\r\n  fusion: {offset: 0.1, quantile: 0.5}\r\n"
    Path("digits.yaml").write_bytes(text.encode())
    settings = resolve("digits.yaml", flags=["--mechanisms.fusion.quantile", "0.7", "--mechanisms.hlm", "null"])
    assert (settings["model.lr"], settings["data.benchmark"], settings["mechanisms.hlm"]) == (3e-4, "digits", None)
    assert (settings["mechanisms.fusion.offset"], settings["mechanisms.fusion.quantile"]) == (0.1, 0.7)


def test_a_bare_class_name_or_an_empty_key_loses_no_setting():
    text = "extends: imnetr_b0inc10\ntrainer:\nmechanisms:\n  fusion: {class_path: GfmFusion}\n  hlm:\n    # base: 2\n"
    Path("own.yaml").write_text(text)
    assert resolve("own.yaml") == resolve("imnetr_b0inc10")


def test_a_baseline_cannot_undo_the_overlay_before_it():
    with pytest.raises(InputError, match="er switches off 'inf_ssm', which inf_ssm asks for"):
        resolve("vim_digits", "inf_ssm", "er")


def test_a_misspelt_flag_cannot_pass_for_an_ablation():
    with pytest.raises(InputError, match="Did you mean centre"):
        resolve("digits", flags=["--mechanisms.center", "null"])


def test_the_saved_config_repeats_the_run(features, run, tmp_path):
    first = toys.fit(features, run, "--seed_everything=5", configs=["rapf"])
    assert yaml.safe_load((run / "config.yaml").read_text())["seed_everything"] == 5
    main(["fit", "--config", str(run / "config.yaml"), "--run_dir=again"])
    assert json.loads(Path("again/results.json").read_text())["accuracy_matrix"] == first["accuracy_matrix"]
    assert toys.weights_of(tmp_path / "again")["fmm.general"].equal(toys.weights_of(run)["fmm.general"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: cifar100_b0inc1.yaml", "Did you mean cifar100_b0inc10.yaml"),
        ("extends: own.yaml", "extends itself"),
        ("data: [", "not valid YAML"),
        ("- a list", "key: value"),
        ("extends: digits\ndata: {incremnt: 3}", "incremnt"),
        ("extends: digits\ndata: {increment: 0}", "increment"),
        ("extends: digits\ntrainer: {max_steps: 9}", "max_steps cannot be set"),
        ("extends: digits\nmodel: {prompt: a cat}", "must hold {name}"),
        ("extends: digits\nmechanisms: [a]", "must map a name"),
        ("extends: [digits, inf_ssm]", "no such mechanism"),
        ("extends: [digits, seq]", "no such mechanism"),
        ("extends: zero_shot", "is an overlay"),
        ("extends: digits\nmodel: {epochs: 0}", "^bad setting model.epochs in .*own.yaml: Not of type Pos[^;]*$"),
        ("extends: digits\nmodel: {epoch: 3}", "^ClipModule has no setting model.epoch, which is in .*own.yaml"),
        ("extends: digits\ndata: 3", "own.yaml: `data` must hold"),
        ("extends: digits\nmodel: {lr: 1}\nmodel: {epochs: 2}", "line 3 repeats the key 'model'"),
        ("extends: digits\nmechanisms: {center: null}", "Did you mean centre"),
        ("extends: [digits, no_hlm, hdsd_as_printed]", "'hlm', which the configs before it lack or switch off"),
        ("extends: digits\nfor_benchmark: {imnetr: {}}", "must be among"),
        ("extends: digits\nseed_everything: -1", "from 0 to"),
        ("extends: digits\ntrainer: {limit_train_batches: 0}", "cannot be set"),
    ],
)
def test_a_bad_config_is_refused(text, message):
    Path("own.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve("own.yaml")
