import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import toys
import yaml
from matplotlib.figure import Figure
from scipy.stats import binomtest

from cl_lightning.cli import main
from cl_lightning.data.classes import Benchmark
from cl_lightning.report.finding import find_runs
from cl_lightning.report.groups import group
from cl_lightning.report.page import _draw_curves, mean_matrix
from cl_lightning.report.writing import report
from cl_lightning.runs import config
from cl_lightning.runs.experiment import Experiment
from cl_lightning.runs.formats import CONFIG_HEADER
from cl_lightning.runs.papers import figures_for
from cl_lightning.runs.upgrade import upgrade_results
from cl_lightning.tasks.scores import summarise
from cl_lightning.utils.errors import InputError

VIM = {
    "model": "Vim, width 384, depth 24, patch_size 16, image_size 224, states 16",
    "pretrained": "vim_s_midclstok_80p5acc.pth",
}


def written(
    folder, configs="cifar100_b0inc10", *flags, sizes=(10,) * 10, each=1000, classes=None, title=None, **provenance
):
    """Write the two files of a run with real settings and made-up scores. Without a `title`, it is an early run."""
    settings = Experiment("fit", config.load(configs.split()), flags).resolved
    random, counts = np.random.default_rng(settings["seed_everything"]), np.broadcast_to(each, len(sizes)).tolist()
    matrix = [random.uniform(50, 90, task + 1).tolist() for task in range(len(sizes))]
    usual = {"benchmark": settings["data"]["benchmark"], "scored_on": "test", "split_hash": "0", "exemplars": 0}
    usual |= {"weights": VIM if "vim" in configs else toys.OPENAI, "seed": settings["seed_everything"]}
    results = {"format_version": 1, "classes": classes or [*map(str, range(sum(sizes)))], "task_sizes": sizes}
    results |= {"method": title} if title else {}
    results |= {"test_counts": counts, "accuracy_matrix": matrix, "provenance": usual | provenance}
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text(CONFIG_HEADER + yaml.safe_dump(settings, sort_keys=False))
    Path(folder, "results.json").write_text(json.dumps(results | summarise(matrix, counts)))
    return Path(folder)


def lines(*paths):
    report([*map(Path, paths)], [Path("out.csv")])
    return [*csv.DictReader(Path("out.csv").read_text().splitlines())]


def test_real_runs_fold_by_seed_and_no_pytorch_is_imported(capsys):
    features = toys.write_features(Path("noisy"), noise=2)
    runs = [toys.fit(features, Path(f"runs/a_seed{n}"), f"--seed_everything={n}", "--model.lr=0.1") for n in range(3)]
    toys.fit(features.rename("moved"), Path("runs/b"), configs=["zero_shot"])
    script = "import sys, cl_lightning.cli as cli; cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = toys.python("-c", script, "report", "runs", "runs/a_seed1/results.json", "--out=page.html")
    assert (done.returncode, done.stderr) == (0, "")
    avg = [run["avg"] for run in runs]
    assert np.std(avg) > 0
    assert re.search(rf"\na +HDSD +3 +{np.mean(avg):.2f} ± {np.std(avg, ddof=1):.2f} ", done.stdout)
    assert re.search(r"\nb +Zero-shot +1 ", done.stdout)
    assert "Paper" not in done.stdout
    assert "Not comparable" not in done.stdout
    assert Path("page.html").read_text().count('src="data:image/png') == 3
    matrix = mean_matrix(group(find_runs([Path("runs")]))[0].rows[0])
    assert matrix[-1] == pytest.approx(np.mean([run["accuracy_matrix"][-1] for run in runs], 0))


def test_runs_with_missing_scores_get_a_page(toy_clip):
    toys.fit_folder(toys.write_images(Path("old"), ["a", "b"], 3), "runs/a", toy_clip, "--data.test_share=null")
    main(
        [
            "learn",
            "runs/a",
            str(toys.write_images(Path("new"), ["c"], 5, seed=1)),
            "--run_dir=runs/b",
            "--data.test_share=0.2",
        ]
    )
    unscored, learnt = lines("runs")
    assert (unscored["last"], learnt["avg"], float(learnt["last"])) == ("", "", toys.results_of(Path("runs/b"))["last"])
    report([Path("runs")], [Path("page.html")])
    assert Path("page.html").read_text().count("<img") == 4


def test_stored_runs_of_every_version_open():
    methods = [line["method"] for line in lines(toys.ROOT / "tests/runs/stored")]
    assert len(methods) == len([*toys.ROOT.glob("tests/runs/stored/*/run")])


@pytest.mark.parametrize(
    ("change", "mark"),
    [
        ({"weights": toys.OPENAI | {"sha256": "b"}}, "weights"),
        ({"weights": toys.OPENAI | {"pretrained": "laion"}}, "weights"),
        ({"learnt_from": "c"}, "weights"),
        ({"split_hash": "1"}, "split"),
        ({"classes": [*map(str, range(100))][::-1]}, "class order"),
        ({"sizes": (50, 50)}, "tasks"),
        ({"sizes": (10, 10)}, "classes, tasks"),
    ],
)
def test_other_protocols_are_neither_folded_nor_compared(change, mark):
    written("a", weights=toys.OPENAI | {"sha256": "a"})
    written("b", "cifar100_b0inc10", "--seed_everything=1", **change)
    found = [(line["group"], line["seeds"], line["warning"]) for line in lines("a", "b")]
    assert found == [("1", "0", ""), ("2", "1", f"Not comparable with 1: other {mark}.")]
    text = report([Path("a"), Path("b")], outs := [Path(f"out.{kind}") for kind in ("html", "md", "tex")])
    assert all(f"Not comparable with 1: other {mark}." in each for each in [text, *map(Path.read_text, outs)])


@pytest.mark.parametrize(
    ("configs", "shape", "method", "figures"),
    [
        ("cifar100_b0inc10", {}, "HDSD", {"avg": 87.10, "last": 80.86}),
        ("cifar100_b0inc10 rapf", {}, "RAPF", {"avg": 85.89, "last": 79.17}),
        ("cifar100_b0inc10 proof", {"title": "PROOF"}, "PROOF", {"avg": 84.88, "last": 76.29}),
        ("imnet100_b0inc20 bofa", {"sizes": (20,) * 5, "title": "BOFA"}, "BOFA", {"avg": 83.61, "last": 74.98}),
        ("cifar100_b50inc10", {"sizes": (50, 25, 15, 10), "each": 2500}, "HDSD", {}),
        ("imnet100_b0inc20", {"sizes": (20,) * 5}, "HDSD", {"avg": 88.67, "last": 81.10}),
        ("imnetr_b0inc20 no_hlm", {"sizes": (20,) * 10, "each": 600}, "HDSD without HLM, centre loss", {"avg": 86.36}),
        ("cifar100_b0inc10 no_gfm", {}, "HDSD without GFM, sparse loss", {}),
        ("cifar100_b0inc10 deep_head", {}, "Deep head", {}),
        ("cifar100_b0inc10", {"each": 100}, "HDSD", {}),
        ("cifar100_b0inc10 validation", {}, "HDSD", {}),
        ("cifar100_b0inc10", {"weights": toys.OPENAI | {"image_size": "64"}}, "HDSD", {}),
        ("vim_cifar100_5tasks seq", {"sizes": (20,) * 5, "each": 2000}, "Seq", {"aa": 36.68, "fm": 55.0}),
        ("vim_cifar100_5tasks inf_ssm_plus", {"sizes": (20,) * 5, "each": 2000}, "Inf-SSM+", {}),
        (
            "vim_imnetr_5tasks xder inf_ssm",
            {"sizes": (40,) * 5, "each": 1200, "scored_on": "held-out"},
            "X-DER + Inf-SSM",
            {"aa": 52.61, "fm": 31.0},
        ),
    ],
)
def test_a_papers_figure_stands_only_beside_its_own_protocol(configs, shape, method, figures):
    (line,) = lines(written("a", configs, **shape))
    assert line["method"] == method
    assert {key.removesuffix("_paper"): float(x) for key, x in line.items() if key.endswith("_paper") and x} == figures


@pytest.mark.parametrize("flag", ["--data.class_order=1", "--mechanisms.fusion.quantile=0.5"])
def test_another_class_order_or_a_swept_setting_gets_no_papers_figure(flag):
    assert not lines(written("a", "cifar100_b0inc10", flag))[0]["avg_paper"]


CIFAR, IMAGENET_R = {}, {"sizes": (20,) * 10, "each": 600}


@pytest.mark.parametrize(
    ("configs", "shape"),
    [
        ("cifar100_b0inc10 hdsd_as_printed", CIFAR),
        ("cifar100_b0inc10 rapf", CIFAR),
        ("imnet100_b0inc20 rapf", {"sizes": (20,) * 5}),
        ("imnetr_b0inc20 hdsd_as_printed no_hlm", IMAGENET_R),
        ("vim_cifar100_5tasks", {"sizes": (20,) * 5, "each": 2000}),
        ("vim_imnetr_5tasks seq", {"sizes": (40,) * 5, "each": 1200}),
    ],
)
def test_the_papers_own_settings_depart_in_nothing_and_each_change_is_named(configs, shape):
    (line,) = lines(run := written("a", configs, **shape))
    assert (bool(line["avg_paper"] or line["aa_paper"]), line["departures"]) == (True, "")
    settings, results = yaml.safe_load((run / "config.yaml").read_text()), toys.results_of(run)
    results = upgrade_results(results, settings)
    deciding = ("epochs", "width", "depth", "patch_size", "image_size", "states")  # whether there is a figure at all
    unused = {"hierarchical_lr"} if "rapf" in configs else set()
    for key, value in settings["model"]["init_args"].items():
        if type(value) in (int, float) and key not in {*deciding, *unused}:
            changed = config.merge(settings, {"model": {"init_args": {key: value + 1}}})
            assert figures_for(changed, results).differences == {f"model.{key}": {"run": value + 1, "paper": value}}


def test_our_defaults_are_said_to_depart_from_the_paper_in_every_format():
    text = report([written("a")], outs := [Path(f"out.{kind}") for kind in ("html", "md", "tex", "csv")])
    for each in [text, *map(Path.read_text, outs)]:
        assert "mechanisms.replay.samples 8000 (paper: 2000)" in each
        assert "mechanisms.prior on (paper: off)" in each


def test_results_hold_the_papers_figure_and_what_departs_from_it(run):
    features = toys.write_features(Path("features"), Benchmark.load("cifar100").names, train=2, test=100)
    main(["fit", "-c", "cifar100_b0inc20", f"--data.root={features}", f"--run_dir={run}", "--model.epochs=1"])
    paper = toys.results_of(run)["paper"]
    assert paper["scores"] == {"avg": 86.53, "last": 81.24}
    assert paper["differences"]["model.epochs"] == {"run": 1, "paper": 25}


def test_the_deep_head_says_when_it_had_no_inner_tokens(features, toy_clip, capsys):
    final = toys.fit(features, Path("a"), configs=["deep_head"])
    assert (final["provenance"]["inner_tokens"], final["method"]) == ([], "Deep head without inner tokens")
    assert "final features alone" in capsys.readouterr().out
    assert toys.fit_folder(toys.write_images(Path("photos"), "ab", 2), "b", toy_clip)["provenance"]["inner_tokens"]
    assert [line["method"] for line in lines("a", "b")] == ["Deep head without inner tokens", "Deep head"]


def test_a_score_after_learn_says_how_little_it_covers(toy_clip, capsys):
    toys.fit_folder(toys.write_images(Path("old"), "abcdef", 2), "old_run", toy_clip)
    capsys.readouterr()
    main(["learn", "old_run", str(toys.write_images(Path("new"), "gh", 15, seed=1)), "--run_dir=run"])
    results, shown = toys.results_of(Path("run")), capsys.readouterr()
    exact = binomtest(round(results["last"] * 6 / 100), 6).proportion_ci(method="wilson")
    assert results["last_interval"] == pytest.approx([100 * exact.low, 100 * exact.high])
    assert results["coverage"] == {"images": 6, "scenes": 6, "scored_classes": 2, "classes": 8}
    interval = f"{100 * exact.low:.0f} to {100 * exact.high:.0f}"
    for text in (shown.out, shown.err):
        assert f"% on 6 held-out images of 2 of the 8 classes (95 % interval: {interval})" in text
    assert re.search(f"Last on 2 of the 8 classes.*95 % interval.*{interval}", report([Path("run")]), re.DOTALL)
    del results["coverage"]  # as earlier releases wrote it
    Path("run/results.json").write_text(json.dumps(results))
    assert "Last on 2 of the 8 classes" in report([Path("run")])


def joint(folder, configs="cifar100_b0inc10", seed=0, **provenance):
    flags = ["--data.increment=null", f"--seed_everything={seed}"]
    return written(folder, configs, *flags, sizes=(100,), each=10_000, **provenance)


def test_a_real_one_task_run_is_the_upper_bound_whatever_its_class_order(features):
    whole = toys.fit(features, Path("runs/a"), "--data.increment=null", "--data.class_order=1")
    toys.fit(features, Path("runs/b"))
    found = [(line["group"], line["method"], line["warning"]) for line in lines("runs")]
    assert found == [("1", "HDSD", ""), ("1", "HDSD, joint (upper bound)", "")]
    assert re.search(rf"upper bound\) +1 +- +{whole['last']:.2f} +- ", report([Path("runs")]))


def test_joint_training_is_the_last_row_of_every_table_that_it_fits():
    backwards = [*map(str, range(100))][::-1]
    seeds = [joint("a_seed0"), joint("a_seed1", seed=1, classes=backwards)]
    written("b"), written("c", sizes=(50, 50), classes=backwards), written("d", split_hash="1")
    found = lines(".")
    assert [line["group"] + line["runs"] for line in found] == ["1b", "1a", "2c", "2a", "3d"]
    assert found[-1]["warning"].startswith("Not comparable with 1: other split. ")
    last = [toys.results_of(run)["last"] for run in seeds]
    for line in found[1::2]:
        assert [float(line["last"]), float(line["last_sd"])] == pytest.approx([np.mean(last), np.std(last, ddof=1)])
        assert not any(line[key] for key in ("avg", "aia", "fm", "avg_paper", "last_paper", "departures"))
    text = report([Path()], outs := [Path(f"out.{kind}") for kind in ("html", "md", "tex")])
    assert all(each.count("HDSD, joint (upper bound)") == 2 for each in [text, *map(Path.read_text, outs)])
    assert Path("out.html").read_text().count("<img") == 6
    _draw_curves(group(find_runs([Path()]))[0], axes := Figure().subplots())
    assert axes.lines[-1].get_linestyle() == "--"
    assert axes.lines[-1].get_ydata() == pytest.approx([np.mean(last)] * 10)


@pytest.mark.parametrize(
    "change",
    [
        {"weights": toys.OPENAI | {"pretrained": "laion"}},
        {"split_hash": "1"},
        {"content_hash": "images:1"},
        {"classes": [*map(str, range(1, 101))]},
        {"learnt_from": "c"},
    ],
)
def test_a_one_task_run_on_other_data_keeps_its_own_table(change):
    _, line = lines(written("a", content_hash="images:0"), joint("b", **change))
    assert (line["group"], line["method"], line["avg"]) == ("2", "HDSD", line["last"])
    assert line["warning"].startswith("Not comparable with 1")


@pytest.mark.parametrize("counts", [[5000, 5000], [4000, 6000]])
def test_joint_training_has_an_aa_only_if_all_tasks_have_equally_many_images(counts):
    configs, is_even = "vim_cifar100_5tasks seq", counts[0] == counts[1]
    _, line = lines(written("a", configs, sizes=(50, 50), each=counts), joint("b", configs))
    assert line["aa"] == (line["last"] if is_even else "")
    text = report([Path()])
    assert (f"{float(line['last']):.2f}" in text, " Last" in text) == (True, not is_even)


def test_some_blocks_get_no_papers_figure():
    run = written("a", "vim_cifar100_5tasks", "--mechanisms.inf_ssm.blocks=[0]", sizes=(20,) * 5, each=2000)
    assert not lines(run)[0]["aa_paper"]


def test_other_data_under_the_same_names_is_not_folded():
    for seed in (0, 1):
        toys.fit(toys.write_features(Path(f"data{seed}"), seed=seed), Path(f"runs/{seed}"), f"--seed_everything={seed}")
    Path("runs/1").rename("elsewhere")
    Path("runs/1").symlink_to("../elsewhere")
    Path("runs/loop").symlink_to(".")
    assert [line["warning"] for line in lines("runs")] == ["", "Not comparable with 1: other features."]


def test_rows_of_one_name_say_what_differs_and_a_copy_does_not_count_twice(caplog):
    written("a/x", "cifar100_b0inc10", "--mechanisms.fusion.quantile=0.5")
    shutil.copytree(written("b/x"), "c/x")
    written("d/x").joinpath("results.json").unlink()
    found = [(line["runs"], line["seeds"], line["avg_sd"]) for line in lines(".")]
    assert found == [(f"x (mechanisms.fusion.quantile={q})", "0", "") for q in (0.5, 1.0)]
    assert "repeats the settings and the seed" in caplog.text
    assert "not finished (1): 'd/x'" in caplog.text


def test_names_stay_text(capsys):
    written(name := "=<img src=x>|[a](b)_%\\input{c}\x1b[2J")
    main(["report", name, *(f"--out=out.{kind}" for kind in ("html", "md", "csv", "tex"))])
    page, markdown, table, latex = (Path(f"out.{kind}").read_text() for kind in ("html", "md", "csv", "tex"))
    assert not any("\x1b" in text for text in (capsys.readouterr().out, page, markdown, table, latex))
    assert "&lt;img src=x&gt;" in page
    assert not re.search(r'<script|href=|<[^>]*src=(?!"data:)', page)
    assert "=&lt;img src=x&gt;&#124;&#91;a&#93;(b)&#95;%" in markdown
    assert ",'=<img" in table
    assert r"\_\%\textbackslash{}input\{c\}" in latex


def test_files_with_windows_line_ends_and_a_mark_give_the_same_report():
    expected = lines(written("a"))
    for path in Path("a").iterdir():
        path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert lines("a") == expected


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("results.json", '"format_version": 1', '"format_version": 9', "format version 9"),
        ("results.json", '"accuracy_matrix": [', '"accuracy_matrix": [[1], ', "does not fit its tasks"),
        ("results.json", '"avg": ', '"avg": "a", "x": ', "results.json is damaged"),
        ("results.json", "provenance", '"', "results.json is damaged"),
        ("config.yaml", "trainer:", "trainer: [", "config.yaml is damaged"),
        ("config.yaml", CONFIG_HEADER, "", "holds no run"),
    ],
)
def test_bad_files_are_named_and_an_old_report_stays(file, old, new, message):
    path, out = written("a") / file, Path("out.md")
    report([Path("a")], [out])
    before = out.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        report([Path("a")], [out])
    assert out.read_text() == before


@pytest.mark.parametrize("kind", ["html", "md", "csv", "tex"])
def test_out_replaces_a_report_and_nothing_else(kind):
    out, other = Path(f"out.{kind}"), Path("first.md")
    report([written("a")], [out])
    own = out.read_text()
    report([Path("a"), written("b", "cifar100_b0inc10", "--seed_everything=1")], [out])
    assert out.read_text() != own
    for text in ("path,label\n1.jpg,cat\n", f"My notes\n\n{own}"):
        out.write_text(text)
        with pytest.raises(InputError, match=f"{out} is there already, and is no report"):
            report([Path("a")], [other, out])
        assert (out.read_text(), other.exists()) == (text, False)


def test_bad_paths_are_named():
    with pytest.raises(InputError, match=r"out.pdf must end in one of .html"):
        report([Path("absent")], [Path("out.pdf")])
    with pytest.raises(InputError, match="absent holds no run"):
        report([Path("absent")])
    with pytest.raises(InputError, match="cannot write"):
        report([written("a")], [Path("a/config.yaml/out.md")])
