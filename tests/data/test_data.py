import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import tarfile
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from polu_export import PoluError
from polu_export.data import download
from polu_export.data.open import open_dataset
from tests.helpers import pixels_of

RANDOM = np.random.default_rng(0)
PIXELS = {
    split: RANDOM.integers(0, 256, (n, 3, 32, 32), np.uint8)
    for split, n in (("train", 6), ("test", 3))
}
LABELS = {"train": [0, 0, 1, 1, 2, 2], "test": [0, 1, 2]}
NAMES = ["Cat", "dog", "train"]


def cifar(root, hundred, binary):
    root.mkdir(parents=True)
    for split, pixels in PIXELS.items():
        name = split if hundred else {"train": "data_batch_1", "test": "test_batch"}[split]
        rows, labels = pixels.reshape(len(pixels), -1), LABELS[split]
        if binary:
            columns = [[9] * len(rows)] * hundred + [labels]
            (root / f"{name}.bin").write_bytes(
                np.column_stack([*columns, rows]).astype(np.uint8).tobytes()
            )
        else:
            fields = {b"data": rows, b"fine_labels" if hundred else b"labels": labels}
            (root / name).write_bytes(pickle.dumps(fields, protocol=2))
    if binary:
        (root / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text(
            "\n".join(NAMES) + "\n\n"
        )
    else:
        names = {"fine_label_names" if hundred else "label_names": NAMES}
        (root / ("meta" if hundred else "batches.meta")).write_bytes(
            pickle.dumps(names, protocol=2)
        )
    return root


def packed(folder):
    with tarfile.open(path := folder.parent / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


def assert_holds_the_images(source):
    for split in PIXELS:
        dataset = open_dataset(source, split)
        assert (dataset.classes, dataset.labels.tolist()) == (tuple(NAMES), LABELS[split])
        np.testing.assert_array_equal(pixels_of(dataset, (32, 32)), PIXELS[split])
        some = dataset.sample(2)
        np.testing.assert_array_equal(pixels_of(some, (32, 32)), PIXELS[split][some.rows])
        assert pixels_of(some, (8, 12)).shape == (2, 3, 8, 12)


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("binary", [False, True])
def test_official_archives(tmp_path, hundred, binary):
    folder = cifar(tmp_path / "cifar-10-batches", hundred, binary)
    for source in (folder, tmp_path, packed(folder)):
        assert_holds_the_images(source)


def png(pixels):
    Image.fromarray(pixels.transpose(1, 2, 0)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize("label", ["label", "fine_label"])
def test_parquet(tmp_path, label):
    (tmp_path / "plain_text").mkdir()
    metadata = {"huggingface": json.dumps({"info": {"features": {label: {"names": NAMES}}}})}
    for split, pixels in PIXELS.items():
        table = pa.table(
            {"img": [{"bytes": png(p)} for p in pixels], label: LABELS[split]}, metadata=metadata
        )
        for i, shard in enumerate((table[:2], table[2:])):
            pq.write_table(shard, tmp_path / "plain_text" / f"{split}-{i}.parquet")
    assert_holds_the_images(tmp_path)


def test_a_folder_per_class(tmp_path):
    for split, pixels in PIXELS.items():
        for i, label in enumerate(LABELS[split]):
            folder = tmp_path / split.title() / NAMES[label]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.{'PNG' if i % 2 else 'png'}").write_bytes(png(pixels[i]))
            (folder / "Thumbs.db").write_text("stray")
            (folder / "._0.png").write_text("stray")
    (tmp_path / "Train" / ".ipynb_checkpoints").mkdir()
    (tmp_path / "Train" / "empty").mkdir()
    assert_holds_the_images(tmp_path)
    undivided = open_dataset(tmp_path / "Train", "train")
    assert (undivided.classes, undivided.split) == (tuple(NAMES), None)
    assert undivided.labels_for(4, ["train", "x", "DOG", "cat"]).tolist() == [3, 3, 2, 2, 0, 0]
    with pytest.raises(PoluError, match="'dog'"):
        undivided.labels_for(2, ["cat", "train"])


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(PoluError, match="refuse"):
        open_dataset(tmp_path, "train")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("data_batch_1.bin", "cut off"), ("train.parquet", "train.parquet"), ("a.txt", "no pictures")],
)
def test_bad_data(tmp_path, name, cause):
    (tmp_path / name).write_bytes(bytes(100))
    with pytest.raises(PoluError, match=cause):
        open_dataset(tmp_path, "train")


def test_download_verifies_and_caches(tmp_path, monkeypatch):
    archive = packed(cifar(tmp_path / "site" / "batches", False, False))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("POLU_EXPORT_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(download, "RETRIES", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setitem(download.ARCHIVES, "cifar10", (archive.name, "0" * 32))
        with pytest.raises(PoluError, match="checksum"):
            open_dataset("cifar10", "train")
        assert list((tmp_path / "polu-export").iterdir()) == []
        with pytest.raises(PoluError, match=r"cannot download.*(404|not found)"):
            open_dataset("cifar100", "train")
        md5 = hashlib.md5(archive.read_bytes()).hexdigest()
        monkeypatch.setitem(download.ARCHIVES, "cifar10", (archive.name, md5))
        (tmp_path / "polu-export" / archive.name).write_text("damaged")
        assert_holds_the_images("cifar10")
        server.shutdown()
    assert_holds_the_images("cifar10")


def test_the_real_cifar10(cifar10):
    dataset = open_dataset(cifar10, "train")
    assert np.bincount(dataset.labels).tolist() == [5000] * 10
    some = dataset.sample(1000)
    assert np.bincount(some.labels).min() > 60
    means = pixels_of(some, (32, 32)).mean((0, 2, 3)) / 255
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=0.015)
