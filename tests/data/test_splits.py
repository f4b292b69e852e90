import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.data.classes import learning_order
from cl_lightning.data.sources.source import ids_of
from cl_lightning.data.splits import cap, hold_out, split_by_list, split_hash
from cl_lightning.tasks.samples import Samples
from cl_lightning.utils.errors import InputError

sizes = st.lists(st.integers(1, 30), min_size=1, max_size=5)


def samples(counts):
    names = [f"c{label}/{index}.jpg" for label, count in enumerate(counts) for index in range(count)]
    return Samples(torch.repeat_interleave(torch.tensor(counts)), ids_of(names), names)


@given(sizes, st.floats(0.01, 0.99))
def test_hold_out_parts_each_class_by_its_share(counts, share):
    kept, held = hold_out(whole := samples(counts), share)
    assert sorted(kept.items + held.items) == sorted(whole.items)
    assert held.labels.bincount(minlength=len(counts)).tolist() == [
        min(max(round(n * share), 1), n - 1) for n in counts
    ]


@given(sizes, st.integers(0, 99))
def test_splits_do_not_depend_on_the_order_of_a_listing(counts, seed):
    whole = samples(counts)
    shuffled = whole[torch.randperm(len(whole), generator=torch.Generator().manual_seed(seed))]
    assert set(hold_out(whole, 0.2)[1].items) == set(hold_out(shuffled, 0.2)[1].items)
    assert set(cap(whole, 3).items) == set(cap(shuffled, 3).items)
    assert cap(whole, 3).labels.bincount().tolist() == [min(n, 3) for n in counts]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 12), st.booleans()), min_size=1), st.floats(0.01, 0.99))
def test_hold_out_parts_no_scene_and_scores_no_learnt_one(groups, share):
    labels, counts, is_learnt = map(torch.tensor, zip(*groups, strict=True))
    scenes, rows = torch.arange(len(groups)), torch.arange(counts.sum())
    whole = Samples(labels.repeat_interleave(counts), rows, rows.tolist(), scenes=scenes.repeat_interleave(counts))
    kept, held = hold_out(whole, share, scenes[is_learnt])
    assert sorted(kept.items + held.items) == whole.items
    assert not torch.isin(held.scenes, torch.cat([kept.scenes, scenes[is_learnt]])).any()
    for label in labels.unique():
        free, wanted = counts[(labels == label) & ~is_learnt], max(1, round(int(counts[labels == label].sum()) * share))
        assert label in kept.labels
        assert (label in held.labels) == (len(free) > 0 and (labels == label).sum() > 1)
        assert (held.labels == label).sum() <= max(wanted, min(free.tolist(), default=0))


def test_the_held_out_images_are_those_whose_names_hash_lowest():
    whole = samples([10])
    lowest = sorted(whole.items, key=lambda name: hashlib.sha256(name.encode()).digest())[:2]
    assert set(hold_out(whole, 0.2)[1].items) == set(lowest)


def test_the_split_hash_sees_a_moved_image_but_no_reordering():
    whole, classes = samples([5, 5]), ["a", "b"]
    first, second = whole[torch.arange(7)], whole[torch.arange(7, 10)]
    reference = split_hash(classes, first, second)
    assert split_hash(classes, first[torch.arange(7).flip(0)], second) == reference
    assert split_hash(classes, whole[torch.arange(6)], whole[torch.arange(6, 10)]) != reference
    assert split_hash(classes[::-1], first, second) != reference


@pytest.mark.parametrize(
    "text",
    [
        "train\nc0/0.jpg\nc1/1.jpg\ntest\nc0/1.jpg\n",
        "\ufeffTrain \r\n\r\n c0\\0.jpg\r\n./c1/1.jpg\t\r\nTEST\r\nc0/1.jpg",
    ],
)
def test_a_split_list_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "list.txt").write_bytes(text.encode())
    train, test = split_by_list(samples([2, 2]), tmp_path / "list.txt")
    assert (train.items, test.items) == (["c0/0.jpg", "c1/1.jpg"], ["c0/1.jpg"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("c0/0.jpg", "line 1"),
        ("train\nc0/0.jpg", "both a line"),
        ("train\nc0/0.jpg\ntest\nc0/0.jpg", "under both"),
        ("train\nc0/0.jpg\ntest\nc0/9.jpg", "lacks: 'c0/9.jpg'"),
    ],
)
def test_a_bad_split_list_is_refused(tmp_path, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        split_by_list(samples([2]), tmp_path / "list.txt")


def test_a_split_list_cannot_pick_from_splits_that_share_paths(tmp_path):
    (tmp_path / "list.txt").write_text("train\nc0/0.jpg\ntest\nc0/1.jpg")
    with pytest.raises(InputError, match="cannot tell the images apart"):
        split_by_list(samples([2]) + samples([2]), tmp_path / "list.txt")


def test_class_orders():
    classes = ["cat", "dog", "eel"]
    assert learning_order(classes, "natural") == [0, 1, 2]
    assert learning_order(classes, [2, 0, 1]) == learning_order(classes, ["eel", "cat", "dog"]) == [2, 0, 1]
    assert learning_order(["10", "2", "7"], [2, 7, 10]) == [1, 2, 0]
    shuffles = {tuple(learning_order(classes, seed)) for seed in range(40)}
    assert len(shuffles) == 6


@pytest.mark.parametrize(
    ("order", "message"), [([0, 1], "missing: '2'"), ([0, 1, 1, 2], "repeated: '1'"), (["cat", "dog", "el"], "'el'")]
)
def test_a_class_order_must_be_a_permutation(order, message):
    with pytest.raises(InputError, match=message):
        learning_order(["cat", "dog", "eel"], order)
