"""Data and class names are understood or refused."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from polu_export import PoluError
from polu_export.data.class_names import read_classes
from polu_export.data.open import open_dataset
from tests.helpers import CLASSES, picture, write_folder


@pytest.mark.parametrize(
    ("train", "test"),
    [("Training", "Testing"), ("seg_train", "seg_test"), ("train2017", "val2017")],
)
def test_splits_are_not_classes(tmp_path, train, test):
    write_folder(tmp_path / "all" / train, 3)
    write_folder(tmp_path / "all" / test, 2)
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "all")
    for source in (tmp_path / "all", archive):
        found = [open_dataset(source, purpose) for purpose in ("train", "test")]
        assert [(len(d), d.classes) for d in found] == [(9, CLASSES), (6, CLASSES)]


def test_a_class_named_train_is_a_class(tmp_path):
    (write_folder(tmp_path, 1) / "red").rename(tmp_path / "train")
    assert open_dataset(tmp_path, "train").classes == ("blue", "green", "train")


def test_training_images_never_pass_for_a_test(tmp_path, package, cli, refused):
    write_folder(tmp_path / "a" / "train", 2)
    refused("has no test split", "eval", package, "--data", tmp_path / "a")
    assert "not a test split" in cli("eval", package, "--data", write_folder(tmp_path / "b", 2)).out


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.png,cat\nb.png,dog\nc.png,cat\n",
        "\ufeffMy photos\r\n\r\nLabel;Image\r\ncat;a\r\ndog;b\r\ncat;c\r\n",
        "pictures/a.png\tcat\npictures\\b.png\tdog\n./pictures/c.png\tcat",
    ],
)
def test_pictures_with_a_table_of_labels(tmp_path, text):
    (tmp_path / "pictures").mkdir()
    for name in "abc":
        picture(0, np.random.default_rng(0)).save(tmp_path / "pictures" / f"{name}.png")
    (tmp_path / "labels.csv").write_bytes(text.encode())
    found = open_dataset(tmp_path, "train")
    assert (found.classes, found.labels.tolist()) == (("cat", "dog"), [0, 1, 0])


def test_hugging_face_layouts(tmp_path):
    def shard(name, labels):
        (tmp_path / name).parent.mkdir(parents=True)
        pq.write_table(pa.table({"image": [b"x"] * len(labels), "label": labels}), tmp_path / name)

    shard("plain/train/0000.parquet", [0, 1, 1, 0])
    shard("plain/validation/0000.parquet", [1, 0])
    shard("plain/test/0000.parquet", [-1, -1, -1])
    assert open_dataset(tmp_path, "test").labels.tolist() == [1, 0]
    shard("cropped/train/0000.parquet", [0, 1])
    with pytest.raises(PoluError, match="several configurations"):
        open_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("a.json", {"1": "dog", "0": "cat"}, None),
        ("a.json", {"id2label": {"0": "cat", "1": "dog"}, "depth": 3}, None),
        ("a.json", {"dog": 1, "cat": 0}, None),
        (
            "a.json",
            {"0": ["n00000001", "cat"], "1": ["n00000002", "dog"]},
            ("n00000001", "n00000002"),
        ),
        ("a.txt", "n00000001 cat\nn00000002 dog\n", ("n00000001", "n00000002")),
        ("a.txt", "\ufeff1: dog\r\n0: cat\r\n\r\n", None),
    ],
)
def test_class_files(tmp_path, name, content, ids):
    (tmp_path / name).write_bytes((content if name == "a.txt" else json.dumps(content)).encode())
    found = read_classes(tmp_path / name)
    assert (found.names, found.ids) == (("cat", "dog"), ids)
