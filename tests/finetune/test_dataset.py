from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from timm.data import create_transform

from cl_lightning.data.batches import Batches
from cl_lightning.finetune.augmentation import Augmentation, Transform
from cl_lightning.finetune.dataset import ImageDataset

IMAGES = [np.array(toys.photograph(seed)) for seed in range(12)]
TRANSFORM = Transform(32, Augmentation())


def test_scored_images_are_timms():
    timm = create_transform(32, interpolation="bicubic", crop_pct=0.875)
    expected = torch.stack([timm(toys.photograph(seed)) for seed in (3, 1)])
    dataset = ImageDataset(IMAGES, TRANSFORM)
    for _ in ("decoded", "kept"):
        torch.testing.assert_close(dataset[torch.tensor([3, 1])], expected)


def test_an_images_augmentation_follows_its_seed_and_not_its_batch():
    rows, state = torch.arange(12), torch.get_rng_state()
    first, second = (ImageDataset(IMAGES, TRANSFORM, seed) for seed in (1, 2))
    assert first[rows][5:8].equal(first[rows[5:8]])
    assert (first[rows] != second[rows]).flatten(1).any(1).all()
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("seed", [None, 1])
def test_a_subset_holds_only_its_images_and_augments_them_as_the_whole_does(seed):
    whole, rows, places = ImageDataset(IMAGES, TRANSFORM), torch.tensor([9, 2, 7]), torch.tensor([2, 0])
    subset, expected = whole.subset(rows), replace(whole, seed=seed)[rows[places]]
    assert len(subset.images) == 3
    assert replace(subset, seed=seed)[places].equal(expected)
    assert replace(subset.subset(places), seed=seed)[torch.arange(2)].equal(expected)
    assert subset.subset(rows[:0])[rows[:0]].shape == (0, 3, 32, 32)


@given(st.integers(1, 11), st.integers(0, 99))
def test_a_mixed_target_gives_each_class_its_share_of_the_pixels(count, seed):
    labels = torch.arange(count)
    mixed, targets = TRANSFORM.mix(labels.float().view(-1, 1, 1, 1).expand(-1, 3, 32, 32), labels, 11, seed)
    shares = (targets - 0.1 / 11) / 0.9
    torch.testing.assert_close(shares @ torch.arange(11.0), mixed.mean((1, 2, 3)), atol=1e-4, rtol=0)
    torch.testing.assert_close(shares.sum(1), torch.ones(count))


@given(st.integers(1, 12), st.integers(2, 4))
def test_ranks_mix_the_same_pairs_as_one_process(count, ranks):
    images, rows = torch.randn(count, 3, 32, 32), torch.arange(count)
    whole, parts = (
        TRANSFORM.mix(images, rows, 12, 7),
        [Batches(images, rows, rows, 12, r, ranks)[0] for r in range(ranks)],
    )
    assert sorted(torch.cat([part.labels for part in parts]).tolist()) == rows.tolist()
    for part in parts:
        torch.testing.assert_close(TRANSFORM.mix(part.inputs, part.labels, 12, 7), [x[part.labels] for x in whole])


def test_all_unreadable_images_are_named_before_training(tmp_path, run):
    root = toys.write_images(tmp_path / "photos" / "train", ["a", "b"], 3).parent
    toys.write_images(root / "test", ["a", "b"], 1)
    (root / "train/a/0.jpg").write_text("no image")
    (root / "train/b/1.jpg").write_bytes((root / "train/b/1.jpg").read_bytes()[:-200])
    with pytest.raises(SystemExit, match=r"(?s)a/0\.jpg: not an image.*b/1\.jpg: .*truncated"):
        toys.fit_vim(run, f"--data.root={root}", "--data.benchmark=null")
    assert not (run / "last.ckpt").exists()
