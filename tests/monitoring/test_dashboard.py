"""What TensorBoard's own server makes of a run folder."""

import html
import json
import re
from io import BytesIO
from pathlib import Path

import numpy as np
import processes
import pytest
import toys
from PIL import Image
from tensorboard import program
from tensorboard.backend import application
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from werkzeug.test import Client

import cl_lightning
from cl_lightning.tasks import Mechanism

NAMES = ["<script>alert(1)</script>", "![x](http://127.0.0.1/x)", "a|b", "**c**", "_d_ &amp;", "犬"]


def board(folder):
    """Return a function that asks the server, with no socket between."""
    app = program.TensorBoard()
    app.configure([None, f"--logdir={folder}"])
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(folder))
    client = Client(application.TensorBoardWSGIApp(app.flags, app.plugin_loaders, provider, app.assets_zip_provider))

    def ask(route, **query):
        answer = client.get(f"/data/plugin/{route}", query_string=query)
        assert answer.status_code == 200, answer.text
        return answer.json if answer.is_json else answer.data

    return ask


def charted(ask, run):
    """Return each chart's title, and the run's tags in it."""
    charts = [chart for part in ask("custom_scalars/layout")["category"] for chart in part["chart"]]
    return {
        chart["title"]: [*ask("custom_scalars/scalars", run=run, tag=chart["multiline"]["tag"][0])["tag_to_events"]]
        for chart in charts
    }


def test_hdsd_fills_every_chart_and_picture(features):
    toys.fit(features, Path("runs/a"), "--mechanisms.fusion.quantile=0.75")
    ask = board("runs")
    charts = charted(ask, "a")
    assert all(charts.values())
    assert len(charts) == 9
    assert (len(charts["On each task"]), len(charts["Loss terms"])) == (3, 4)
    pictures = ask("images/tags")["a"]
    assert pictures.keys() == {"accuracy/matrix", "gfm/gamma_and_tau", "hlm/spectrum", "subspaces/overlap"}
    for tag in pictures:
        last = ask("images/images", run="a", tag=tag)[-1]
        picture = Image.open(BytesIO(ask("images/individualImage", blob_key=last["query"].partition("=")[2])))
        assert len(set(picture.convert("L").tobytes())) > 20
    assert len(ask("histograms/histograms", run="a", tag="gfm/gamma")) == 2
    assert [value for _, value in toys.curves("runs/a")["gfm/weights_kept"]] == [0.75, 0.75]


def test_the_drift_of_the_blocks_adds_up_to_the_loss(run):
    toys.fit_vim(run, "--model.depth=3", "--mechanisms.inf_ssm.blocks=[0,2]", "--trainer.log_every_n_steps=1")
    tags, curves = charted(board(run), ".")["Inf-SSM: drift of each block"], toys.curves(run)
    assert sorted(tags) == ["drift/block_00", "drift/block_02"]
    first, second = (curves[tag][-1][1] for tag in tags)
    assert first != second
    assert 1e6 * (first + second) / 2 == pytest.approx(curves["loss/inf_ssm"][-1][1], rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_confused_pairs_are_the_models_mistakes_and_their_names_stay_text(run, ranks):
    root = toys.write_features(Path("noisy"), NAMES, noise=3, test=30)
    processes.succeed(toys.fit_arguments(root, run), ranks)
    page = board(run)("text/text", run=".", tag="confused_classes/text_summary")[-1]["text"]
    assert set(re.findall(r"<(\w+)", page)) == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    cells = [html.unescape(cell) for cell in re.findall("<td[^>]*>(.*?)</td>", page)]
    test, model = toys.load_file(root / "test.safetensors"), cl_lightning.load(run)._stored.tensors
    guesses = (test["features"] @ model["map"].T @ model["text"].T).argmax(1)
    counts = (6 * test["labels"] + guesses).bincount(minlength=36).view(6, 6).fill_diagonal_(0)
    shown = [counts[NAMES.index(a), NAMES.index(b)].item() for a, b in zip(cells[::3], cells[1::3], strict=True)]
    assert shown == counts.flatten().topk(10).values.tolist()
    assert cells[2::3] == [f"{count} of 30" for count in shown]


def test_the_hparams_tab_has_the_settings_of_all_runs(features):
    toys.fit(features, Path("runs/a"))
    toys.fit(features, Path("runs/b"), configs=["rapf"])
    ask = board("runs")
    columns = {each["name"]: each for each in ask("hparams/experiment", request=json.dumps({}))["hparamInfos"]}
    assert {"mechanisms.hlm.base", "mechanisms.hard_pairs.margin", "seed_everything"} < columns.keys()
    assert sorted(columns["mechanisms.fusion"]["domainDiscrete"]) == ["GfmFusion", "RapfFusion"]
    request = {"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"], "includeMetrics": True}
    for row in ask("hparams/session_groups", request=json.dumps(request))["sessionGroups"]:
        scores = {each["name"]["tag"]: each["value"] for each in row["metricValues"]}
        assert scores["accuracy/seen"] == pytest.approx(toys.results_of(Path("runs", row["name"]))["last"])
        assert row["hparams"]["mechanisms.replay.samples"] == {"a": 8000, "b": 2000}[row["name"]]


class Showy(Mechanism):
    def on_task_end(self, module):
        module.show("my/number", np.float32(module.task))
        module.show("my/typo", lambda axes: axes.plott())
        module.show("my/values", [1, 2, np.nan])
        module.show("my/text", "*hello*")
        module.show("my/picture", lambda axes: axes.plot([1, 2]))


def test_a_mechanism_shows_numbers_histograms_text_and_pictures(features, run, monkeypatch):
    monkeypatch.setattr(toys, "Showy", Showy, raising=False)
    toys.fit(features, run, "--mechanisms.showy=toys.Showy")
    ask = board(run)
    assert [value for _, value in toys.curves(run)["my/number"]] == [0, 1, 2]
    assert sum(count for *_, count in ask("histograms/histograms", run=".", tag="my/values")[-1][2]) == 2
    assert "<em>hello</em>" in ask("text/text", run=".", tag="my/text/text_summary")[-1]["text"]
    assert "my/picture" in ask("images/tags")["."]
