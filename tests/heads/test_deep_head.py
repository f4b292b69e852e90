import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torchmetrics.functional.classification import multiclass_calibration_error

from cl_lightning.data.sources.features import read_features
from cl_lightning.heads import DeepHead, Task, deep
from cl_lightning.heads import moments as moments_module
from cl_lightning.heads.deep_fit import fit_layer
from cl_lightning.heads.lda import discriminants, fresh_means, noise_dimensions
from cl_lightning.heads.moments import Moments, leading_scatter
from cl_lightning.heads.projection import project
from cl_lightning.heads.settings import Settings
from cl_lightning.heads.simulation import Simulation
from cl_lightning.tasks.samples import KINDS, Layers
from cl_lightning.utils.errors import InputError


def moments_of(x, labels, rank=64):
    moments = Moments()
    moments.add(((label, x[labels == label]) for label in labels.unique().tolist()), rank)
    return moments


def fitted(x, labels, text, **settings):
    moments, settings = moments_of(x, labels), Settings(**settings)
    return fit_layer(project(moments, discriminants(moments, [x.shape[1]], 0.3), text, settings), settings, seed=0)


def blobs(centres, count, spread=None):
    labels = torch.arange(len(centres)).repeat_interleave(torch.as_tensor(count))
    noise = torch.randn(len(labels), centres.shape[1])
    return centres[labels] + (noise if spread is None else noise * spread[labels]), labels


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 11))
def test_moments_are_the_same_in_any_number_of_instalments(sizes, width):
    parts, other, moments = [torch.randn(size, width) + size for size in sizes], torch.randn(5, width), Moments()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moments_module, "PANEL", 4)
        moments.add([(0, other), *((1, part) for part in parts)], rank=11)
    rows = torch.cat(parts)
    own, others = (torch.tensor(np.cov(x.T, ddof=0) * len(x)).float().view(width, width) for x in (rows, other))
    assert moments.counts == [5, sum(sizes)]
    torch.testing.assert_close(moments.means[1], rows.mean(0))
    torch.testing.assert_close(moments.scatter(), own + others, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(moments.times(other.T), (own + others) @ other.T, atol=1e-2, rtol=1e-4)
    torch.testing.assert_close(moments.factors[1].float().T @ moments.factors[1].float(), own, atol=0.2, rtol=1e-2)


def test_the_leading_scatter_finds_the_common_causes_and_never_exceeds_the_whole():
    rows = torch.randn(300, 3) @ torch.randn(3, 50) + 0.1 * torch.randn(300, 50)
    kept = leading_scatter(rows, 3)
    left = torch.linalg.eigvalsh((rows.T @ rows - kept.T @ kept).double())
    assert len(kept) == 3
    assert left.min() > -1e-2
    assert left.sum() < 0.01 * rows.square().sum()


def test_without_shrinkage_the_discriminants_are_scikit_learns():
    x, labels = blobs(torch.randn(4, 9), 100)
    x = x @ (torch.eye(9) + 0.2 * torch.randn(9, 9))
    found = discriminants(moments_of(x, labels), [4, 5], 1e-9)
    expected = torch.tensor(LinearDiscriminantAnalysis(solver="lsqr").fit(x, labels).coef_).float()
    torch.testing.assert_close(found.weight.T, expected - expected.mean(0), atol=1e-3, rtol=1e-3)
    assert found.leverage == pytest.approx(9 / (400 - 4), rel=1e-2)


@pytest.mark.parametrize("count", [2, 30, 200])
def test_the_leverage_is_the_share_of_a_residual_that_is_fitted_away(count):
    x, labels = blobs(torch.randn(3, 400), count)
    moments = moments_of(x, labels)
    means, images = torch.stack(moments.means).double(), len(x)
    residuals = x - means[labels]
    variance = (residuals.square().sum(0) + (means - means.mean(0)).square().sum(0)) / (images - 1)
    ridge = 0.3 * 400 * (variance + (0.1 + 10 / (images - 1)) * variance.mean())
    hat = residuals @ torch.linalg.solve(residuals.T @ residuals + ridge.diag(), residuals.T)
    assert 1 - discriminants(moments, [400], 0.3).leverage == pytest.approx(
        1 - hat.trace().item() / (images - 3), rel=0.02
    )


def test_simulated_scores_are_those_of_fresh_images_not_of_the_learnt_ones():
    centres = 0.3 * torch.randn(5, 600)
    (x, labels), (fresh, _) = blobs(centres, 200), blobs(centres, 500)
    moments = moments_of(x, labels)
    found = discriminants(moments, [600], 0.05)
    seen = project(moments, found, torch.zeros(5, 0), Settings(principal_axes=0))
    drawn = Simulation(seen, Settings(drift=0), seed=0).draw().visual.transpose(0, 1)  # blobs have no drift

    def separation(scores):
        own = scores.diagonal(dim1=0, dim2=2)
        return (own.mean() / (scores - scores.mean(1, keepdim=True)).std()).item()

    learnt, real = (separation(((rows - found.centre) @ found.weight).view(5, -1, 5)) for rows in (x, fresh))
    assert learnt > 2 * real
    assert separation(drawn) == pytest.approx(real, rel=0.15)


@given(st.lists(st.sampled_from([1, 3, 200]), min_size=2, max_size=6))
def test_fresh_means_are_the_scores_of_the_true_means_however_uneven_the_classes(counts):
    """With many dimensions, each mean's noise has its expected length, and is orthogonal to everything else."""
    true, noise = torch.randn(2, len(counts), 40_000, generator=torch.Generator().manual_seed(0)) / 200
    means = true + 1.5 * noise / torch.tensor(counts).sqrt()[:, None]
    offsets = means - means.mean(0)
    scores = offsets @ offsets.T
    reliable = 1 - 1.5**2 / torch.tensor(counts) / (scores.diagonal() * len(counts) / (len(counts) - 1))
    torch.testing.assert_close(fresh_means(scores, reliable), (true - means.mean(0)) @ offsets.T, atol=0.04, rtol=0)


@pytest.mark.parametrize("dimensions", [20, 300])
def test_the_angles_between_means_tell_their_dimensions(dimensions):
    means = torch.randn(60, dimensions)
    offsets = means - means.mean(0)
    assert noise_dimensions(offsets @ offsets.T, Settings()).item() == pytest.approx(dimensions, rel=0.15)


def test_principal_axes_follow_the_largest_spread_and_tell_no_class_apart():
    spread = torch.ones(3, 30).index_fill(1, torch.tensor([4, 9]), 10)
    x, labels = blobs(torch.randn(3, 30), 500, spread)
    moments = moments_of(x, labels)
    found = discriminants(moments, [30], 0.3)
    axes = project(moments, found, torch.zeros(3, 0), Settings(principal_axes=2)).weight[:, 3:]
    assert ((torch.stack(moments.means) - found.centre) @ axes).abs().max() < 1e-4
    assert torch.linalg.svdvals(axes[[4, 9]]).min() > 0.95


def test_a_class_that_comes_in_parts_has_the_moments_of_the_whole(monkeypatch):
    x, labels = blobs(torch.randn(2, 8), [50, 7])
    task, found = Task(x, labels, ["a", "b"], torch.arange(57), None, 0), []
    for rows, parts in ((50, 2), (16, 5)):
        monkeypatch.setattr(deep, "ROWS_AT_ONCE", rows)
        classes = [*deep.class_rows(task, {"features": 8})]
        (moments := Moments()).add(classes, rank=8)
        assert len(classes) == parts
        found.append([moments.counts, moments.means, moments.scatter()])
    torch.testing.assert_close(*found)


def test_the_order_of_the_images_changes_only_the_rounding():
    torch.manual_seed(0)
    x, labels = blobs(0.3 * torch.randn(4, 40), 12)
    order = torch.randperm(len(x))
    found = [F.linear(x, *fitted(x[rows], labels[rows], torch.zeros(4, 40))) for rows in (order, order.flip(0))]
    torch.testing.assert_close(*(each.softmax(1) for each in found), atol=2e-3, rtol=0)


@pytest.mark.parametrize("small", [3, 8])
def test_lone_images_keep_their_recall_when_other_classes_grow(small):
    torch.manual_seed(0)
    centres = 0.35 * torch.randn(10, 100)
    (x, labels), (fresh, expected) = blobs(centres, 200), blobs(centres, 300)
    is_first = torch.arange(len(x)) % 200 == 0
    recalls = []
    for rows in (is_first, is_first | (labels >= small)):
        chances = F.linear(fresh, *fitted(x[rows], labels[rows], torch.zeros(10, 100))).softmax(1)
        recalls.append((chances.argmax(1) == expected).view(10, -1).double().mean(1))
    assert recalls[1][:small].mean() > recalls[0][:small].mean() - 0.06
    assert recalls[1].mean() > recalls[0].mean() + 0.05
    assert chances.amax(1).mean() < recalls[1].mean() + 0.02  # it expects a drift that blobs lack, so it may be modest


def test_from_moments_it_matches_a_regression_on_the_images_and_is_calibrated():
    centres, spread = 0.5 * torch.randn(8, 20), (0.6 * torch.randn(8, 20)).exp()
    (x, labels), (fresh, expected) = blobs(centres, 1500, spread), blobs(centres, 1000, spread)
    logits = F.linear(fresh, *fitted(x, labels, torch.zeros(8, 20), sharpening=1))  # blobs have the samples' tails
    reference = LogisticRegression(max_iter=500).fit(x, labels).score(fresh, expected)
    assert (logits.argmax(1) == expected).double().mean() > reference - 0.01
    assert multiclass_calibration_error(logits.softmax(1), expected, 8) < 0.04


def test_with_more_classes_than_axes_it_stays_accurate_and_calibrated():
    effort = {"most_axes": 20, "principal_axes": 8, "samples": 1600}  # as 1,000 classes would have it
    centres = 0.55 * torch.randn(40, 60)
    (x, labels), (fresh, expected) = blobs(centres, 200), blobs(centres, 100)
    logits = F.linear(fresh, *fitted(x, labels, torch.zeros(40, 60), **effort))
    reference = LinearDiscriminantAnalysis().fit(x, labels).score(fresh, expected)
    assert (logits.argmax(1) == expected).double().mean() > reference - 0.01
    assert multiclass_calibration_error(logits.softmax(1), expected, 40) < 0.06


def test_few_images_lean_on_telling_names_and_ignore_others():
    centres = 0.35 * torch.randn(40, 100)  # enough that no random names are right by luck
    (x, labels), (fresh, expected) = blobs(centres, 2), blobs(centres, 200)

    def accuracy(text):
        return (F.linear(fresh, *fitted(x, labels, text)).argmax(1) == expected).double().mean()

    named, unnamed, misnamed = map(accuracy, (centres, 0 * centres, 0.2 * torch.randn(40, 100)))
    assert named > unnamed + 0.1
    assert misnamed > unnamed - 0.03


def test_one_image_is_not_drowned_by_thousands():
    centres = torch.randn(3, 60)
    (x, labels), (fresh, expected) = blobs(centres, [1, 3000, 40]), blobs(centres, 200)
    right = F.linear(fresh, *fitted(x, labels, torch.zeros(3, 60))).argmax(1) == expected
    assert right.view(3, -1).double().mean(1).min() > 0.85


@given(
    st.lists(st.sampled_from([1, 2, 6, 80]), min_size=2, max_size=5), st.sampled_from([0, 0.1, 30]), st.integers(1, 20)
)
def test_the_head_is_finite_whatever_the_classes(counts, distance, width):
    x, labels = blobs(distance * torch.randn(len(counts), width), counts)
    assert all(each.isfinite().all() for each in fitted(1 + x / 1000, labels, torch.randn(len(counts), width)))


@pytest.mark.parametrize("count", [1, 3])
def test_images_that_are_all_alike_give_even_odds(count):
    x, labels = torch.ones(2 * count, 5), torch.arange(2).repeat(count)
    assert F.linear(x, *fitted(x, labels, torch.eye(2, 5))).softmax(1).sub(0.5).abs().max() < 0.1


def test_neither_order_nor_tasks_change_the_head(features):
    inputs, found = read_features(features).test.features(), []
    for increment, order in ((6, "natural"), (1, 3), (4, 5)):
        module, _ = toys.train_head(features, DeepHead(), increment=increment, data={"class_order": order})
        by_name = sorted(range(6), key=module.scenario.classes.__getitem__)
        found.append(module.head(inputs).softmax(1)[:, by_name])
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=5e-3, rtol=0)


def test_its_state_does_not_grow_with_the_images(tmp_path):
    def size(images):
        toys.train_head(toys.write_features(tmp_path / str(images), train=images), head := DeepHead(rank=4))
        return sum(x.numel() for key in ("means", "factors", "panels") for x in getattr(head, key))

    assert size(10) == size(100) == 6 * 5 * toys.WIDTH + toys.WIDTH**2


def test_the_blocks_are_stretched_to_the_tower():
    head = DeepHead(["class_12", "mean_8", "mean_7", "centre_1"])
    assert head.outputs([Layers("", 24, KINDS)]) == ["features", "class_24", "mean_16", "mean_14", "centre_2"]
    assert head.outputs([Layers("", 3, KINDS)]) == ["features", "class_3", "mean_2", "centre_1"]
    assert head.outputs([Layers("", 0, ()), Layers("2.", 4, ("mean",))]) == [
        "features",
        "2.features",
        "2.mean_3",
        "2.mean_2",
    ]
    with pytest.raises(InputError, match="not 'class_13', 'patches_2'"):
        DeepHead(["class_13", "patches_2"])
