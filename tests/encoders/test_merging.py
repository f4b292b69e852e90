"""Token merging: its maths, and the encoder that runs it."""

from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import processes
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from toy_encoders import write_timm

import cl_lightning
from cl_lightning.cli import main
from cl_lightning.data.images import PillowImage
from cl_lightning.encoders import Encoder
from cl_lightning.encoders.merging import Merged, clusters
from cl_lightning.utils.errors import InputError

CPU, SIZE = torch.device("cpu"), 72  # which makes 81 patches, and 41 and 21 of those
IMAGES = [PillowImage(toys.photograph(seed, (SIZE, SIZE))) for seed in range(5)]
OUTPUTS = ["features", "mean_1", "centre_3", "patches_4"]
seeds = st.integers(0, 99)


def vit(folder, kind="registers"):
    return write_timm(folder, kind, embed_dim=128, depth=4)


def plain_clusters(tokens, sizes, count):
    def distance(i, j):
        return 1 - F.cosine_similarity(tokens[i], tokens[j], dim=0).item()

    ranked = sorted(range(len(tokens)), key=lambda i: (-sizes[i], i))
    scores = {i: sizes[i] * min((distance(i, j) for j in ranked[:place]), default=2) for place, i in enumerate(ranked)}
    leaders = sorted(sorted(scores, key=scores.get)[-count:])
    return [min(range(count), key=lambda k: distance(i, leaders[k])) for i in range(len(tokens))]


@given(st.integers(2, 14), st.integers(1, 4), seeds)
def test_clusters_are_those_of_plain_loops(tokens, largest, seed):
    torch.manual_seed(seed)
    x, sizes = torch.randn(2, tokens, 6).double(), torch.randint(1, largest + 1, (2, tokens)).double()
    expected = [
        plain_clusters(image, its_sizes.tolist(), tokens // 2) for image, its_sizes in zip(x, sizes, strict=True)
    ]
    assert clusters(x, sizes, tokens // 2).tolist() == expected


@given(st.integers(0, 5), st.integers(64, 90), st.sampled_from([0, 1]), seeds)
def test_each_token_counts_once_and_keeps_its_length_even_if_all_are_alike(prefix, patches, spread, seed):
    torch.manual_seed(seed)
    x = 3 * F.normalize(torch.randn(8) + spread * torch.randn(2, prefix + patches, 8), dim=2)
    once, merged = Merged(prefix).halved(x)
    twice, merged = merged.halved(once)
    assert twice.shape[1] == prefix + -(-patches // 4)
    assert twice[:, :prefix].equal(x[:, :prefix])
    assert [row.bincount().tolist() for row in merged.places] == merged.sizes.tolist()
    torch.testing.assert_close(twice.norm(dim=2), torch.full(twice.shape[:2], 3.0))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("kind", ["registers", "mean pooling"])
def test_merging_copies_changes_nothing(kind, precision, tmp_path):
    """Without positions, an image of 21 kinds of patches loses nothing, if attention weighs each by its copies."""
    tower = Encoder(vit(tmp_path, kind), image_size=SIZE, precision=precision).tower(CPU)
    tower.positions.zero_()
    kinds = torch.cat([torch.arange(21), torch.randint(3, (60,))])[torch.randperm(81)]
    patches = torch.randint(256, (21, 3, 8, 8), dtype=torch.uint8)[kinds].view(9, 9, 3, 8, 8)
    pixels = patches.permute(2, 0, 3, 1, 4).reshape(1, 3, SIZE, SIZE)
    expected, lengths, last = tower(pixels, OUTPUTS), [], tower.blocks[-1]
    tower.merge_from, last.feed_forward = 1, lambda x: lengths.append(x.shape[1]) or type(last).feed_forward(last, x)
    for name, found in tower(pixels, OUTPUTS).items():
        assert (found - expected[name]).norm() < (0.03 if precision == "int8" else 1e-4) * found.norm()
    assert lengths == [len(tower.prefix) + 21]


@pytest.mark.parametrize("precision", ["16-bit", "int8"])
def test_it_has_its_own_cache_entries_and_no_image_depends_on_its_batch(precision, tmp_path, monkeypatch):
    name = vit(tmp_path)
    plain, merged = (
        Encoder(name, None, SIZE, precision, merge_from=first).encode_images(IMAGES, CPU, OUTPUTS)
        for first in (None, 2)
    )
    assert [plain[key].equal(merged[key]) for key in OUTPUTS] == [False, True, False, False]
    monkeypatch.setenv("CL_LIGHTNING_CACHE", str(tmp_path / "another"))
    alone = Encoder(name, None, SIZE, precision, merge_from=2).encode_images(IMAGES[3:4], CPU, OUTPUTS)
    assert all(alone[key].equal(merged[key][3:4]) for key in OUTPUTS)


ON_A_SECOND_DEVICE = """
import torch, simulated_device
from cl_lightning.encoders import Encoder

device, encoder = simulated_device.install(), Encoder(name, None, 72, "float32", merge_from=1)
pixels = torch.randint(256, (2, 3, 72, 72), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
expected, found = (encoder.tower(each)(pixels, outputs) for each in (torch.device("cpu"), device))
torch.testing.assert_close({key: x.cpu() for key, x in found.items()}, expected, atol=1e-4, rtol=1e-4)
print({x.device.type for x in found.values()} == {device.type})
"""


def test_it_merges_on_a_second_device(tmp_path):
    (ended,) = processes.succeed(partial(exec, ON_A_SECOND_DEVICE, {"name": vit(tmp_path), "outputs": OUTPUTS}))
    assert ended.out.split() == ["True"]


@pytest.mark.parametrize(
    ("kind", "first", "message"),
    [
        ("cnn", 1, "Only a plain ViT"),
        ("vit", 3, "less than the 3 blocks"),
        ("vit", -1, "positive"),
        ("vit", 1, "16 patches"),
    ],
)
def test_what_cannot_merge_is_refused(kind, first, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Encoder(write_timm(tmp_path, kind), merge_from=first).encode_images(IMAGES)


def test_features_reports_and_exports_keep_the_setting(tmp_path, capsys):
    settings = {"model": vit(tmp_path / "vit"), "image_size": SIZE, "precision": "float32", "merge_from": 1}
    *plain, merging = (f"--model.encoder.{key}={value}" for key, value in settings.items())
    flags = [*plain, "--trainer.accelerator=cpu", f"--data.root={toys.write_images(Path('photos'), 'abc', 6)}"]
    main(["encode", "-c", "simplecil", *flags, merging, "--out=features"])
    with pytest.raises(InputError, match=r"pass --model\.encoder\.merge_from 1\."):
        cl_lightning.fit("simplecil", run_dir="refused", flags=[*flags, "--data.root=features"])
    model = cl_lightning.fit("simplecil", run_dir="run", flags=[*flags, merging, "--data.root=features"])
    unmerged = cl_lightning.fit("simplecil", run_dir="plain", flags=flags)
    main(["report", "run"])
    assert "with tokens merged from block 1" in capsys.readouterr().out
    model.export("out", "onnx")
    expected = model.probabilities(pictures := [each.image for each in IMAGES])
    assert not expected.allclose(unmerged.probabilities(pictures), atol=1e-3)
    assert cl_lightning.load("out", "cpu").probabilities(pictures).equal(expected)
    (found,) = onnxruntime.InferenceSession("out/model.onnx").run(
        None, {"pixels": np.stack(pictures).transpose(0, 3, 1, 2)}
    )
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)
