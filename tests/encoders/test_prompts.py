from pathlib import Path

import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

from cl_lightning.clip import ClipModule
from cl_lightning.data.classes import Benchmark
from cl_lightning.encoders.prompts import as_written, prompt_names


@pytest.mark.parametrize(
    ("given_names", "expected"),
    [
        ("001.apple|102.Black_footed_Albatross", "apple|Black footed Albatross"),
        ("01 apple|2) pear|3 - fig|(4) lime|class_5_plum|kiwi_006", "apple|pear|fig|lime|plum|kiwi"),
        ("1_cat|2 dog|3-owl|4eel", "cat|dog|owl|eel"),
        ("001.3D_printer|apple_01", "3D printer|apple"),
        ("10 dollar|20 euro|5 pound", None),
        ("1 finger|2 fingers|fist", None),
        ("n02085620-Chihuahua|GoldenRetriever|BMWSedan", "Chihuahua|Golden Retriever|BMW Sedan"),
        ("7 Up|iPod|McIntosh|Boeing 747|1.5 litres|3D printer|007|DVDs|犬", None),
        ("SKU-1|SKU-2|SKU-001|SKU-002", None),
        ("10 euro|20 euro|01.cat|02.cat", None),
        ("RedFox|red_fox", "RedFox|red fox"),
    ],
)
def test_numbering_goes_and_meaning_stays(given_names, expected):
    names = given_names.split("|")
    assert "|".join(prompt_names(names, [len(names)])) == (expected or given_names)


@given(
    st.lists(st.from_regex(r"(0?[12]\.)(cat|RedFox|dog)(-00?[12])?", fullmatch=True), min_size=2, unique_by=as_written)
)
def test_names_stay_distinct_and_ignore_later_tasks(names):
    found = prompt_names(names, [1] * len(names))
    assert len(set(found)) == len(names)
    assert found[:-1] == prompt_names(names[:-1], [1] * (len(names) - 1))


@pytest.mark.parametrize("title", ["cifar100", "imagenet100", "imagenet_r"])
def test_the_benchmarks_keep_their_prompts(title):
    names = Benchmark.load(title).names
    assert prompt_names(names, [len(names)]) == [*map(as_written, names)]


def test_numbered_folders_give_the_plain_ones_text_and_keep_their_names(toy_clip):
    for run, names in {"plain": ["apple", "red fox"], "numbered": ["001.apple", "002.RedFox"]}.items():
        assert toys.fit_folder(toys.write_images(Path(f"{run} photos"), names, 2), run, toy_clip)["classes"] == names
    torch.testing.assert_close(*(toys.weights_of(Path(run))["text"] for run in ("plain", "numbered")))


def test_features_with_the_names_as_written_need_no_weights(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(ClipModule, "prompts", lambda module, names: [f"a good photo of a {name}." for name in names])
        features = toys.write_features(Path("features"), ["001.apple", "002.pear"])
    monkeypatch.delattr("cl_lightning.clip.ClipEncoder.encode_texts")
    assert toys.fit(features, run)["last"] > 90
