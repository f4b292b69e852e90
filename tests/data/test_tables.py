import json
import shutil
from pathlib import Path

import pytest
import toys

from cl_lightning.data.sources.roots import read_source
from cl_lightning.utils.errors import InputError

PETS = {"0.jpg": "cat", "1.jpg": "crème, brûlée", "2.jpg": "cat", "3.jpg": "007"}
CLEAN = 'path,label\nimg/0.jpg,cat\nimg/1.jpg,"crème, brûlée"\nimg/2.jpg,cat\nimg/3.jpg,007\n'


def read(root):
    """Return each split's labels, by the images' paths."""
    source, folder = read_source(Path(root), None), Path("data")
    return [
        split
        and {
            str(Path(x.path).resolve().relative_to(folder.resolve())): source.classes[n]
            for x, n in zip(split.items, split.labels, strict=True)
        }
        for split in (source.train, source.test)
    ]


def under(folder):
    return {f"{folder}/{name}": label for name, label in PETS.items()}


def write(files, *folders):
    toys.write_images(Path("data"), folders, 4)
    for name, content in files.items():
        Path("data", name).write_bytes(content if isinstance(content, bytes) else content.encode())


def lines(form):
    return "".join(form.format(name=name, stem=name[0], label=label) + "\n" for name, label in PETS.items())


@pytest.mark.parametrize("root", ["data", "data/labels.csv"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("è", "e\u0300").replace("img/2", "path,label\nimg/2"),
        ("File Name\tClass\n" + lines("img\\{name}\t{label}")).encode("utf-16"),
        "sep=;\nMy pets, 2026;;\n;;\nLabel;Path;\n" + lines(" {label} ;./img/{name};") + ";;\n\n",
        "Datei;Art\n" + lines("{name};{label}"),
        lines('img/{name},"{label}"'),
        "id,label,notes\n" + lines('{stem},"{label}","two\nlines"'),
        ",id,filename,label\n" + lines('9,9,{name},"{label}"'),
        "path|label\n" + lines("C:\\Users\\me\\pets\\IMG\\{name}|{label}"),
        'filename, 007, cat, Unlabeled,"crème, brûlée"\n0.jpg, 0, 1, 0, 0\n1.jpg,0,0,0,1\n2.jpg,0,1,0,0\n3.jpg,1,0,0,0',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, root):
    write({"labels.csv": text}, "img")
    assert read(root) == [under("img"), None]


TABLES = {
    "metadata.csv": "file_name,label\n" + lines('{name},"{label}"'),
    "metadata.jsonl": "".join(json.dumps({"file_name": name, "labels": [x]}) + "\n" for name, x in PETS.items()),
    "_classes.csv": 'filename, 007, cat,"crème, brûlée"\n0.jpg,0,1,0\n1.jpg,0,0,1\n2.jpg, 0, 1, 0\n3.jpg, 1, 0, 0\n',
}


@pytest.mark.parametrize("name", TABLES)
def test_flat_splits_take_their_labels_from_their_tables(name):
    write({f"{split}/{name}": TABLES[name] for split in ("train", "valid", "test")}, "train", "valid", "test")
    assert read("data") == [under("train"), under("test")]


def test_a_number_is_one_class_however_it_is_written():
    write({"labels.csv": "path;label\n0.jpg;7.0\n1.jpg;7,00\n2.jpg;7.0E+00\n3.jpg;007\n4.jpg;#N/A\n"}, "img")
    assert read_source(Path("data"), None).classes == ["007", "7"]


def test_tables_beside_flat_splits_and_a_sample_submission(caplog):
    table = "id,label\n" + lines('{stem},"{label}"')
    write(
        {"train.csv": table, "val.csv": table, "sample_submission.csv": table, "test.csv": "id\n0\n"},
        "train",
        "val",
        "test",
    )
    assert read("data") == [under("train"), under("val")]
    assert "for want of a label: 'data/test/0.jpg'" in caplog.text


def test_a_split_comes_from_a_column_or_from_the_path():
    rows = [lines(f'{split}/{{name}},"{{label}}"') for split in ("train", "test")]
    turned = "path,label,Split\n" + rows[0].replace("\n", ",Test\n") + rows[1].replace("\n", ",training\n")
    write({"a.csv": "path,label\n" + "".join(rows), "b.csv": turned}, "train", "test")
    assert read("data/a.csv") == read("data/b.csv")[::-1] == [under("train"), under("test")]


def test_folders_are_classes_unless_a_table_cuts_across_them():
    by_folder = "".join(f"{folder}/{n}.jpg,{label}\n" for label, folder in enumerate("ab") for n in range(4))
    write({"list.csv": "path,label\n" + by_folder, "sales.csv": "id,class\n77,x\n", "notes.csv": b"\xff\0"}, "a", "b")
    Path("data/mistakes.csv").write_text("path,label\na/0.jpg,b\na/1.jpg,c\n")
    assert read_source(Path("data"), None).classes == ["a", "b"]
    Path("data/mistakes.csv").unlink()
    write({"list.csv": "path,label\n" + lines('a/{name},"{label}"') + lines('b/{name},"{label}"')})
    with pytest.raises(InputError, match=r"ambiguous: list\.csv gives other labels"):
        read("data")
    assert read("data/list.csv") == [under("a") | under("b"), None]


@pytest.mark.parametrize("name", ["credits.csv", "metadata.csv"])
@pytest.mark.parametrize("column", ["photographer", "fold", "license"])
def test_a_table_about_something_else_leaves_the_class_folders_alone(column, name):
    write({name: f"file,{column}\n" + lines("a/{name},Ann") + lines("b/{name},{stem}")}, "a", "b")
    assert read_source(Path("data"), None).classes == ["a", "b"]


def test_a_flat_test_split_with_a_table_beside_class_folders_and_icons():
    files = {"Train.csv": "Path,ClassId\n" + lines("Train/0/{name},0") + lines("Train/1/{name},1")}
    files |= {
        f"{x}.csv": "Path,ClassId\n" + "".join(f"{x}/{n}.jpg,{n % 2}\n" for n in range(4)) for x in ("Test", "Meta")
    }
    write(files, "Train/0", "Train/1", "Test", "Meta")
    assert [len(split) for split in read("data")] == [8, 4]


def test_of_several_tables_one_counts_for_each_split():
    table = "path,label,dataset\n" + lines('{name},"{label}",clinic')
    write({"train_val.csv": table, "sample.csv": "path,label\n" + lines("test/{name},cat")}, "train", "test")
    write({"train_folds.csv": "path,fold\n" + lines("train/{name},{stem}")})
    assert read("data") == [under("train"), None]
    write({"train_old.csv": table})
    with pytest.raises(InputError, match=r"Both .*train_old\.csv and .*train_val\.csv hold labels"):
        read("data")


def test_a_split_may_lie_deep_in_the_paths():
    rows = "".join(lines(f'images/{split}/{{name}},"{{label}}"') for split in ("train", "test"))
    write({"train_test_split.csv": "path,label\n" + rows}, "images/train", "images/test")
    assert read("data") == [under("images/train"), under("images/test")]


def test_captions_and_predictions_are_no_labels_unless_asked_for():
    captions = "file_name,text\n" + lines("a/{name},a photo")
    write({"metadata.csv": captions}, "a", "b")
    assert read_source(Path("data"), None).classes == ["a", "b"]
    Path("data/metadata.csv").unlink()
    write({"out.csv": "path,label,probability\n" + lines('data/a/{name},"{label}",0.9')})
    assert read_source(Path("data"), None).classes == ["a", "b"]
    assert read("data/out.csv") == [under("a"), None]


def test_tiny_imagenet_as_it_is_distributed():
    boxes = "".join(f"{n}.jpg\t{('n01443537', 'n01629819')[n % 2]}\t0\t32\t44\t62\n" for n in range(4))
    files = {"val/val_annotations.txt": boxes, "wnids.txt": "n01443537", "train/n01443537/n01443537_boxes.txt": boxes}
    write(files, "train/n01443537/images", "train/n01629819/images", "val/images", "test/images")
    train, test = read("data")
    assert (len(train), train["train/n01443537/images/1.jpg"]) == (8, "goldfish")
    assert test == {f"val/images/{n}.jpg": ("goldfish", "fire salamander")[n % 2] for n in range(4)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "img/9.jpg,cat\n", "not there, from line 6 on: 'img/9.jpg'"),
        (CLEAN + "~a0.jpg,cat\n" + "x" * 400 + ",cat\n", "not there"),
        (CLEAN + "other/0.jpg,cat\n", "not there"),
        (CLEAN + "0.jpg,cat\n", "line 6: '0.jpg' could be any of 'img/0.jpg', 'more/0.jpg'"),
        (CLEAN.replace('"', ""), "line 3 has more cells"),
        (CLEAN.replace("2.jpg,cat", "2.jpg,Cat"), "'Cat' and 'cat'"),
        (CLEAN.replace("2.jpg,cat", "2.jpg,cat."), "'cat' and 'cat.'"),
        (CLEAN.encode("cp1252"), "as UTF-8 text"),
        ("path,cat,dog\nimg/0.jpg,1,1\n", "line 2 gives one image the labels 'cat', 'dog'"),
        ("path,size,colour\nimg/0.jpg,1,red\n", "needs a column `label`"),
        ("path,label,split\nimg/0.jpg,cat,later\n", "line 2: split must be train or test"),
        ("path,label\n", "lists no image"),
        ("", "needs a header"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(text, message):
    write({"labels.csv": text}, "img", "more")
    with pytest.raises(InputError, match=message) as error:
        read("data/labels.csv")
    assert "labels.csv" in str(error.value)


def test_a_table_gives_the_model_of_its_class_folders(toy_clip):
    photos = toys.write_images(Path("photos"), ["cat", "dog"], 6)
    rows = [f"{path.relative_to(photos)},{path.parent.name}\n" for path in sorted(photos.glob("*/*"), reverse=True)]
    (shutil.copytree(photos, Path("listed")) / "labels.csv").write_text("path,label\n" + "".join(rows))
    folders, table = (toys.fit_folder(root, run, toy_clip) for root, run in ((photos, "a"), ("listed/labels.csv", "b")))
    for key in ("split_hash", "content_hash"):
        assert folders["provenance"][key] == table["provenance"][key]
