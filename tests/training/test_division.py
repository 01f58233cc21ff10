"""A run learns what it is given."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import polu_export
from polu_export import PoluError
from polu_export.api.evaluate import evaluate
from polu_export.data.open import DataSource
from polu_export.training.division import balanced, validation_and_training
from tests.helpers import ROOT, picture, settings_for

SMALL = {"width": 0.1, "batch_size": 16, "device": "cpu"}


def write_classes(root, *counts):
    random = np.random.default_rng(0)
    for label, count in enumerate(counts):
        (root / f"kind{label:02}").mkdir(parents=True)
        for i in range(count):
            picture(label % 3, random, 8).save(root / f"kind{label:02}" / f"{i}.png")
    return root


def counts(folder, **options):
    data = DataSource(folder)
    parts = validation_and_training(data, settings_for(data, **options))
    return [np.bincount(part.labels, minlength=len(part.classes)).tolist() for part in parts]


def test_validation_is_drawn_by_class_and_leaves_each_a_picture(tmp_path):
    assert counts(write_classes(tmp_path / "a", 60, 30, 9, 1)) == [[6, 3, 1, 0], [54, 27, 8, 1]]
    assert min(counts(write_classes(tmp_path / "b", *[2] * 31))[1]) == 1
    assert min(counts(tmp_path / "a", limit=8)[1]) == 1
    with pytest.raises(PoluError, match="only one picture"):
        counts(write_classes(tmp_path / "c", 1, 1, 1, 1))


def test_the_datas_own_validation_split_is_used(tmp_path):
    write_classes(tmp_path / "train", 10, 10)
    write_classes(tmp_path / "val", 2, 3)
    assert counts(tmp_path) == [[2, 3], [10, 10]]


def test_a_rare_class_is_repeated_to_half_the_average():
    labels = np.repeat([0, 1, 3], [80, 37, 3])
    assert np.bincount(labels[balanced(labels)]).tolist() == [80, 37, 0, 20]


def test_a_rare_class_is_learned(tmp_path):
    best = polu_export.train(write_classes(tmp_path / "d", 150, 150, 4), tmp_path / "run", **SMALL)
    shutil.rmtree(write_classes(tmp_path / "fresh", 0, 0, 40) / "kind00")
    assert evaluate(best, tmp_path / "fresh").top1 > 70


def test_mirror_images_are_different_classes_unless_the_user_says_so(tmp_path):
    random = np.random.default_rng(0)
    for name, side in (("left", slice(None, 8)), ("right", slice(8, None))):
        (tmp_path / "d" / name).mkdir(parents=True)
        for i in range(40):
            pixels = random.integers(0, 100, (16, 16, 3), np.uint8)
            pixels[:, side] += 150
            Image.fromarray(pixels).save(tmp_path / "d" / name / f"{i}.png")
    best = polu_export.train(tmp_path / "d", tmp_path / "run", epochs=8, **SMALL)
    assert evaluate(best, tmp_path / "d").top1 > 95
    assert settings_for(tmp_path / "d", flip=True).flip


def test_cifar_is_known_to_bear_mirroring(cifar10):
    assert settings_for(cifar10).flip
    assert not settings_for(cifar10, flip=False).flip


def test_a_checkpoint_of_format_1_is_stretched_as_it_was_trained(tmp_path):
    (path,) = (ROOT / "tests" / "formats" / "v1").glob("*.pt")
    torch.save(torch.load(path)["state_dict"], tmp_path / "bare.pt")
    for source in (path, tmp_path / "bare.pt"):
        assert polu_export.load(source).architecture.transform.stretch


def test_a_full_disk_is_named(tmp_path, model):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        with pytest.raises(PoluError, match=r"cannot write .* too large"):
            polu_export.save(model, tmp_path / "model.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not any(tmp_path.iterdir())
