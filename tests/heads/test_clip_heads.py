import json
import math
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import toy_encoders
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cl_lightning
from cl_lightning.data.images import FileImage
from cl_lightning.encoders import Encoder
from cl_lightning.heads import Bofa, Engine, Proof, Task
from cl_lightning.heads.clip import bofa, engine, proof, trained
from cl_lightning.heads.clip.descriptions import read_descriptions
from cl_lightning.heads.clip.fusion import Fusion, fused_scores, new_fusion, share
from cl_lightning.heads.clip.gda import Gda, merged_precision, task_precision
from cl_lightning.utils.errors import InputError

NAMES = ["cat", "dog", "owl", "sea_lion"]
WIDTHS = {"features": toys.WIDTH, "class_3": 32}


def described(names=NAMES):
    pairs = {own: {other: [f"Less {other}", "more legs"] for other in names if other != own} for own in names}
    Path("described.json").write_text(json.dumps(pairs), encoding="utf-8-sig")
    return "described.json"


HEADS = {
    "proof": lambda: Proof(exemplars=12, epochs=20, lr=0.005),
    "bofa": lambda: Bofa(rank=8),
    "engine": Engine,
    "described": lambda: Engine(described()),
}


@given(st.integers(1, 4), st.integers(0, 2), st.integers(1, 3))
def test_the_fusion_is_self_attention_over_each_image_and_the_shared_tokens(classes, tasks, count):
    fusion = new_fusion(8, torch.Generator().manual_seed(0))._replace(gain=torch.randn(8), shift=torch.randn(8))
    tokens, context, images = torch.randn(classes, 2, 8), torch.randn(tasks, 3, 8), 3 * torch.randn(count, 8)
    attention = nn.MultiheadAttention(8, 1)
    attention.in_proj_weight.data = torch.cat(fusion[:3])
    attention.out_proj.weight.data, attention.out_proj.bias.data = fusion.output, fusion.bias
    for image, found in zip(images, fused_scores(fusion, share(fusion, tokens, context), images), strict=True):
        x = torch.cat([image[None], tokens.view(-1, 8), context.view(-1, 8)])
        out = F.layer_norm(x + attention(x, x, x)[0], [8], fusion.gain, fusion.shift)
        torch.testing.assert_close(found.flatten(), out[1 : 1 + 2 * classes] @ out[0], atol=1e-3, rtol=1e-4)


def test_the_contrastive_losses_have_their_hand_worked_values():
    logits = torch.tensor([[3.0, 1], [2, 2]]).log()
    rows, columns = -math.log(3 / 4 * 2 / 4) / 2, -math.log(3 / 5 * 2 / 3) / 2
    assert trained.diagonal_loss(logits).item() == pytest.approx(rows)
    assert trained.pair_loss(logits).item() == pytest.approx((rows + columns) / 2)
    eye, paired, unscaled = torch.eye(2), math.log(1 + 1 / 100), math.log(1 + 1 / math.e)
    assert engine.engine_loss(eye, eye, eye, None).item() == pytest.approx(paired + unscaled / 2, abs=1e-5)
    assert engine.engine_loss(eye, eye, eye[:1], eye).item() == pytest.approx(paired + 2 * unscaled, abs=1e-5)
    assert bofa.bofa_loss(3 * eye, eye, torch.arange(2), eye).item() == pytest.approx(paired, abs=1e-5)


def test_the_precisions_have_their_hand_worked_values():
    residuals = torch.tensor([[2.0, 0], [-2, 0], [0, 0]])  # a scatter of diag(8, 0), and a covariance of trace 4
    torch.testing.assert_close(task_precision(residuals), torch.tensor([2 / 12, 2 / 4]).diag())
    assert not task_precision(torch.zeros(1, 2)).any()
    merged = merged_precision(torch.eye(2), 4 * torch.eye(2), torch.tensor([[2.0, 0], [4, 0]]), torch.zeros(1, 2))
    torch.testing.assert_close(merged, torch.tensor([2 + 2 / 27 * 9, 2]).diag())


def test_the_gaussian_classifier_is_the_log_density_less_a_term_that_all_classes_share():
    rows, labels, gda = torch.randn(30, 5), torch.arange(3).repeat(10), Gda(4, 5)
    gda.add(rows, labels)
    units = F.normalize(rows)
    offsets = units[:, None] - units.view(10, 3, 5).mean(0)
    distances = (offsets @ gda.precision * offsets).sum(2) - (units @ gda.precision * units).sum(1, keepdim=True)
    torch.testing.assert_close(gda(rows), F.pad(-distances / 2 - math.log(3), (0, 1)))


def test_bofa_keeps_the_update_in_the_directions_that_old_images_use_least():
    kept = bofa.safe_part(torch.tensor([[1.0, 2, 3]]), torch.tensor([5.0, 0.1, 1]).diag(), rank=2)
    torch.testing.assert_close(kept, torch.tensor([[0.0, 2, 3]]))


def test_bofa_takes_the_least_share_of_text_that_classifies_best():
    eye = torch.eye(2)
    assert bofa.best_text_share(eye, torch.arange(2), eye.flip(0), eye) == 0.55


def test_engine_reranks_its_candidates_by_their_descriptions_against_each_other(monkeypatch):
    monkeypatch.setattr(engine, "CANDIDATES", 2)
    differences = torch.zeros(4, 4, 2)
    differences[0, 2], differences[2, 0] = torch.tensor([[3.0, 4], [0, 2]])
    differences[0, 1] = differences[1, 0] = 9
    cosines = torch.tensor([[-0.1, -0.5, -0.2, 0]])  # the last class is still to come
    torch.testing.assert_close(
        engine.reranked(torch.tensor([[0.0, 7]]), cosines, differences, torch.arange(4) < 3),
        torch.tensor([[0.8, 0, 1, 0]]),
    )


def learnt(head, clip, tasks, classes=4):
    """Fit a head to blobs, a task for each list of labels. Return fresh rows too."""
    torch.manual_seed(0)
    encoder, head.widths = Encoder(clip), {"features": toys.WIDTH} if isinstance(head, Proof) else WIDTHS
    (norm, projection), centres = encoder.final_layers(), torch.randn(4, 32)

    def rows(labels):
        tokens = centres[labels] + 0.4 * torch.randn(len(labels), 32)
        return torch.cat([norm(tokens) @ projection.T, tokens], dim=1)[:, : sum(head.widths.values())]

    head.build(classes, sum(head.widths.values()))
    for index, some in enumerate(tasks):
        labels, names = torch.tensor(some).repeat(30), NAMES[: max(map(max, tasks[: index + 1])) + 1]
        head.fit(Task(rows(labels), labels, names, torch.arange(len(labels)), None, 0, names=names, encoder=encoder))
    return rows(labels := torch.arange(4).repeat(25)), labels


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_it_learns_each_task_and_no_score_depends_on_the_batch_or_on_classes_to_come(name, toy_clip):
    tasks = [[0], [1, 2], [0, 3]]
    rows, labels = learnt(head := HEADS[name](), toy_clip, tasks)
    scores = head(rows)
    assert (scores.argmax(1) == labels).view(25, 4).double().mean(0).min() > 0.8
    torch.testing.assert_close(head(rows[7:8]), scores[7:8], atol=1e-4, rtol=1e-4)
    learnt(roomy := HEADS[name](), toy_clip, tasks, classes=7)
    torch.testing.assert_close(roomy(rows)[:, :4], scores, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_proof_shares_its_exemplars_equally_and_adds_context_only_for_new_classes(toy_clip):
    learnt(head := Proof(exemplars=7, epochs=1), toy_clip, [[0, 1], [1], [0]], classes=2)
    assert ([*map(len, head.kept)], len(head.context)) == ([3, 3], 1)


@torch.no_grad()
def test_proof_keeps_the_images_nearest_to_a_classs_mean(toy_clip):
    rows = torch.eye(toys.WIDTH)[:3]
    rows[2] = rows[0] + rows[1]
    (head := Proof(exemplars=1, epochs=1)).build(1, toys.WIDTH)
    head.fit(Task(rows, torch.zeros(3).long(), ["a"], torch.arange(3), None, 0, names=["a"], encoder=Encoder(toy_clip)))
    assert head.kept[0].equal(rows[2:])


def test_proofs_loss_has_its_hand_worked_value():
    """Without attention's values, each output is its token's layer norm: (1, −1) or (−1, 1)."""
    eye, nothing = torch.eye(3, 2), torch.zeros(2, 2)
    fusion = Fusion(eye[:2], eye[:2], nothing, nothing, nothing[0], torch.ones(2), nothing[0])
    network = proof.Network(eye, eye, torch.ones(1, 3, 2), torch.tensor(3.0).log(), fusion)
    loss = proof.proof_loss(network, 5 * eye[:2], torch.arange(2), eye[:2], eye[:2].flip(0), torch.clone)
    texts, prototypes, paired = (math.log(1 + math.exp(x)) for x in (-4, 4, -3))
    assert loss.item() == pytest.approx(texts + prototypes + paired, abs=1e-3)


@torch.no_grad()
def test_the_scores_blend_their_parts_as_the_papers_say(toy_clip):
    rows, _ = learnt(head := Bofa(rank=32), toy_clip, [[0, 1]])
    first, (z, h) = head.trained, head.split(rows)
    learnt(head := Bofa(rank=32), toy_clip, [[0, 1], [2, 3]])  # at full rank, a task keeps all of its update
    cosines = F.normalize(h @ (first + head.trained).T) @ head.vectors.T
    torch.testing.assert_close(head(rows), 0.1 * head.gda(h) + 0.9 * cosines)

    learnt(head := Engine(described(), scale=1), toy_clip, [[0, 1, 2, 3]])
    cosines = F.normalize(z @ head.image_map[:-1] + head.image_map[-1]) @ head.vectors.T
    reranked = F.normalize(z) @ F.normalize(head.differences.sum(1)).T  # all four are candidates
    torch.testing.assert_close(head(rows), 0.8 * F.normalize(head.gda(h)) + 0.1 * (reranked + cosines))


def test_engine_learns_more_from_another_folder(toy_clip, monkeypatch):
    flags = [f"--model.encoder.model={toy_clip}", f"--model.head.descriptions={described()}"]
    toys.fit(toys.write_images(Path("photos"), NAMES[:3], 5), "run", *flags, configs=["engine"])
    model, more = cl_lightning.load("run", "cpu"), toys.write_images(Path("more"), NAMES[2:], 5, seed=1).absolute()
    monkeypatch.chdir("photos")
    assert model.learn(more, "../next").classes == NAMES
    assert toys.weights_of(Path("../next"))["head.differences"].any(2).equal(~torch.eye(4, dtype=torch.bool))


def test_features_of_other_weights_are_refused():
    clip, photos = toys.write_clip(Path("clip").absolute()), toys.write_images(Path("photos"), NAMES, 5)
    toys.main(["encode", "-c", "base/hdsd", f"--data.root={photos}", f"--model.encoder.model={clip}", "--out=features"])
    toys.write_clip(Path("clip"), seed=1)
    with pytest.raises(SystemExit, match="other weights of the same name"):
        toys.fit("features", "run", f"--model.encoder.model={clip}", configs=["proof"])


def test_it_reads_what_clip_projects(toy_clip):
    encoder, head = Encoder(toy_clip, precision="float32"), Bofa()
    head.widths, photos = WIDTHS, toys.write_images(Path("photos"), "a", 2).glob("*/*")
    head.build(1, 48)
    found = encoder.encode_images([*map(FileImage, map(str, photos))], outputs=[*WIDTHS])
    projection = head.take_norm(Task(*[None] * 6, encoder=encoder))
    z, h = head.split(torch.cat([found[name] for name in WIDTHS], dim=1))
    torch.testing.assert_close(h @ projection.T, z, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", HEADS)
def test_a_run_states_its_method_and_exports_to_onnx(name, toy_clip):
    flags = [f"--model.encoder.model={toy_clip}", "--model.encoder.precision=float32"]
    flags += [f"--model.head.descriptions={described()}"] * (name == "described")
    photos = toys.write_images(Path("photos"), NAMES, 5)
    results = toys.fit(photos, "run", *flags, configs=["engine" if name == "described" else name])
    titles = {"proof": "PROOF", "bofa": "BOFA", "engine": "ENGINE without descriptions", "described": "ENGINE"}
    assert (results["method"], results["provenance"]["exemplars"]) == (titles[name], 2000 if name == "proof" else 0)
    Path("described.json").unlink(missing_ok=True)
    cl_lightning.load("run", "cpu").export("out", "onnx")  # which compares it with PyTorch
    (chances,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {"pixels": np.ones((3, 3, 32, 32), "uint8")})
    assert chances.sum(1) == pytest.approx([1] * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "must map each class"),
        ("{", "must map each class"),
        ('{"cat": {"sea lion": ["a"]}}', "how 'sea_lion' differs from 'cat'"),
        ('{"cat": {"sea_lion": "a"}}', "how 'cat' differs from 'sea_lion'"),
    ],
)
def test_faulty_descriptions_are_named(text, message):
    Path("own.json").write_text(text)
    with pytest.raises(InputError, match=f"own.json .*{message}"):
        read_descriptions(Path("own.json"), ["cat", "sea_lion"])


def test_what_it_cannot_be_fitted_to_is_refused_before_any_encoding(toy_clip, features, monkeypatch):
    monkeypatch.setattr(Encoder, "table", None)
    photos, clip = toys.write_images(Path("photos"), NAMES, 5), f"--model.encoder.model={toy_clip}"
    pooled = toys.write_clip(Path("pooled").absolute(), pool_type="avg")
    for config, flags, message in (
        ("engine", [clip, f"--model.head.descriptions={described(NAMES[:3])}"], "differs from"),
        ("bofa", [f"--model.encoder.model={pooled}"], "does not project a class token"),
        ("proof", [f"--model.encoder.model={toy_encoders.write_timm(Path('vit').absolute())}"], "has no text"),
    ):
        with pytest.raises(SystemExit, match=message):
            toys.fit(photos, config, *flags, configs=[config])
    with pytest.raises(SystemExit, match="last class token, which these features lack"):
        toys.fit(features, "run", configs=["bofa"])
