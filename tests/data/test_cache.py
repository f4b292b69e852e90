import random
from pathlib import Path

import processes
import pytest
import torch
import toys

from cl_lightning.data.cache import FeatureCache

KEYS = [random.Random(n).randbytes(32) for n in range(300)]
VECTORS = torch.arange(300.0)[:, None] + torch.linspace(0, 0.5, 512)


def fill(cache, rows):
    with cache:
        cache.put([KEYS[row] for row in rows], VECTORS[rows])


def rows_in(cache):
    found = dict(cache.read(KEYS))
    rows = [row for row, key in enumerate(KEYS) if key in found]
    assert all(VECTORS[row].equal(torch.tensor(found[KEYS[row]])) for row in rows)
    assert cache.width() in (0, 512)
    return rows


@pytest.mark.parametrize("seed", range(24))
def test_a_damaged_file_gives_no_wrong_vector_and_can_be_filled_again(seed):
    fill(cache := FeatureCache("test"), [*range(300)])
    content, draw = bytearray(cache.path.read_bytes()), random.Random(seed)
    for _ in range(1 + seed % 4):  # the first pages hold the schema and the roots of the table and its index
        start = draw.choice([0, 4096, 8192, draw.randrange(len(content))]) + draw.randrange(4096) * (seed % 2)
        content[start : start + 200] = draw.randbytes(200)
    cache.path.write_bytes(content[: len(content) // 2] if seed % 6 == 0 else content)
    fill(cache, sorted(set(range(300)) - set(rows_in(cache))))
    assert len(rows_in(cache)) == 300


@pytest.mark.parametrize("damage", ["a page", "the end"])
def test_damage_costs_only_the_entries_that_it_hits(damage):
    fill(cache := FeatureCache("test"), [*range(300)])
    content = cache.path.read_bytes()
    place = (len(content) // 4096 - 20) * 4096
    cache.path.write_bytes(content[:place] + (bytes(4096) + content[place + 4096 :]) * (damage == "a page"))
    assert 270 < len(rows_in(cache)) < 300


def test_two_runs_fill_one_cache_at_once(toy_clip, tmp_path):
    """Neither starts to encode until both have found the cache empty."""
    photos = toys.write_images(tmp_path / "photos", ["cat", "dog", "eel", "fox"], 50)
    commands = [toys.fit_arguments(photos, name, f"--model.encoder.model={toy_clip}") for name in ("a", "b", "warm")]
    both_have_read = ("cl_lightning.encoders.table:_encode", 1, processes.CONTEXT.Barrier(2).wait)
    ended = processes.run_each(commands[:2], [{}, {}], dict.fromkeys((0, 1), both_have_read))
    ended += processes.run(commands[2])
    assert [(each.status, "Encoding" in each.err) for each in ended] == [(0, True), (0, True), (0, False)]
    a, b, warm = (toys.weights_of(Path(name)) for name in ("a", "b", "warm"))
    torch.testing.assert_close([a, b], [warm, warm], rtol=0, atol=0)
