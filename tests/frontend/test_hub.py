"""Published models answer as their own library's pipeline does."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import polu_export
from polu_export import PoluError, Predictor
from polu_export.data.synthetic import synthetic_inputs
from polu_export.data.transform import Transform
from polu_export.frontend.hints import Hints
from polu_export.frontend.readers.published import learn_preprocessing


def assert_same_answers(source, package):
    pipeline, predictor = transformers.pipeline("image-classification", source), Predictor(package)
    for size in ((90, 131), (400, 259)):
        photo = Image.fromarray((255 * synthetic_inputs((3, *size))[0].T).astype(np.uint8))
        theirs, ours = pipeline(photo), predictor.predict(photo, 5)
        assert [p.label for p in ours] == [p["label"] for p in theirs]
        np.testing.assert_allclose(
            [p.probability for p in ours], [p["score"] for p in theirs], atol=1e-3
        )


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "image_size": 32, "initializer_range": 0.3},
        id2label=dict(enumerate("abcdefg")),
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    settings = {"size": {"shortest_edge": 37}, "crop_size": 32, "image_mean": [0.4, 0.5, 0.6]}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(
        json.dumps(settings | {"image_processor_type": "BitImageProcessor", "resample": 3})
    )
    return tmp_path / "vit"


def test_a_local_folder(folder, tmp_path):
    contract = polu_export.export(folder, out_dir=tmp_path / "p").contract
    assert (contract.transform.resize, contract.transform.interpolation) == ((37, 37), "bicubic")
    assert_same_answers(str(folder), tmp_path / "p")


def test_no_code_from_a_repository_runs(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PoluError, match="cannot load"):
        polu_export.export(folder, out_dir=tmp_path / "p")
    assert not (tmp_path / "ran").exists()


def test_only_the_prefix_reaches_the_hub(refused):
    refused("does not exist", "microsoft/resnet-50")


@pytest.mark.skipif(not os.environ.get("POLU_EXPORT_ALL_TESTS"), reason="downloads 100 MB")
def test_a_model_by_name(tmp_path):
    manifest = polu_export.export("hf:microsoft/resnet-50", out_dir=tmp_path / "p")
    assert (manifest.source.repository, len(manifest.source.revision)) == (
        "microsoft/resnet-50",
        40,
    )
    assert_same_answers("microsoft/resnet-50", tmp_path / "p")


@pytest.mark.parametrize("round_down", [False, True])
@pytest.mark.parametrize(("crop", "side"), [(224, 256), (224, 224), (224, 235), (32, 37), (63, 70)])
def test_the_rounding_of_the_crop_is_learned(crop, side, round_down):
    theirs = Transform.of((crop, crop), side, False, "bicubic", round_down)
    found = learn_preprocessing(lambda image: theirs.read(image) / 255, [side], Hints())
    assert found.transform == theirs


def saved_resnet(folder, processor, **settings):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], **settings)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def test_a_processor_that_gives_bgr(tmp_path):
    steps = {"image_processor_type": "MobileViTImageProcessor", "size": 36, "crop_size": 32}
    source = saved_resnet(tmp_path / "own", steps, num_labels=5)
    assert polu_export.export(source, out_dir=tmp_path / "p").contract.bgr
    assert_same_answers(str(source), tmp_path / "p")


def test_a_grey_regression(tmp_path):
    steps = {"image_processor_type": "ViTImageProcessor", "size": 32}
    steps |= {"image_mean": [0.5], "image_std": [0.5]}
    settings = {"num_channels": 1, "problem_type": "regression", "id2label": {0: "age"}}
    source = saved_resnet(tmp_path / "own", steps, **settings)
    contract = polu_export.export(source, out_dir=tmp_path / "p").contract
    assert (contract.shape, contract.task) == ((1, 32, 32), "features")


def test_a_padded_crop_does_not_spoil_the_mean():
    def process(image):
        return np.pad(np.asarray(image.resize((8, 8))).T / 255 - 0.4, [(0, 0), (1, 1), (1, 1)])

    found = learn_preprocessing(process, [8], Hints(resize=10))
    assert found.mean == pytest.approx([0.4] * 3)


@pytest.mark.parametrize("through_transformers", [False, True])
def test_timms_own_names_for_its_classes(through_transformers, tmp_path):
    timm = pytest.importorskip("timm")
    model, folder = timm.create_model("test_resnet", num_classes=2), tmp_path / "own"
    described = model.pretrained_cfg | {"input_size": [3, 32, 32], "num_classes": 2}
    config = {"architecture": "test_resnet", "num_classes": 2, "pretrained_cfg": described}
    config |= {"label_names": {1: "n2", 0: "n1"}, "label_descriptions": {"n1": "cat", "n2": "dog"}}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if through_transformers:
        kind = {"id2label": {0: "cat", 1: "dog"}, "problem_type": "multi_label_classification"}
        tuned = transformers.AutoModelForImageClassification.from_pretrained(folder, **kind)
        tuned.save_pretrained(folder := tmp_path / "tuned")
    contract = polu_export.export(folder, out_dir=tmp_path / "p").contract
    assert (contract.classes, contract.task == "multi-label") == (
        ("cat", "dog"),
        through_transformers,
    )
