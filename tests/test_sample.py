import pyarrow.parquet as pq
import pytest
import torch

import polu_export
from polu_export.data.open import open_dataset
from tests.helpers import ROOT, pixels_of

SAMPLE = ROOT / "samples" / "model.pt"


def test_it_is_full_width_and_small():
    assert polu_export.load(SAMPLE).architecture.width == 1
    assert SAMPLE.stat().st_size < 5e6


def test_it_is_accurate_and_exports_to_the_same_classes(cifar10, tmp_path):
    dataset = open_dataset(cifar10, "test").sample(500)
    contract = polu_export.export(SAMPLE, out_dir=tmp_path / "p").contract
    x = contract.from_pixels(pixels_of(dataset, (32, 32)))
    model = polu_export.load(SAMPLE).requires_grad_(False)
    expected = torch.cat([model(part) for part in torch.tensor(x).split(16)]).argmax(1).numpy()
    assert (expected == dataset.labels).mean() >= 0.9
    for file in ("onnx", "fast"):
        assert (polu_export.Predictor(tmp_path / "p", file).logits(x).argmax(1) == expected).all()


@pytest.mark.parametrize(
    "flags",
    [
        "--fp16 --torchscript --pt2 --triton --native --int8 --data DATA",
        "--fp16 --native --int16 --compact --input uint8 --dynamic-size --stretch --no-antialias",
        "--input-shape 3,40,48 --resize 46 --interpolation bicubic --multi-label --classes CLASSES",
    ],
)
def test_every_flag_of_the_export(flags, cifar10, cli, tmp_path):
    """On the trained weights, whose rounding no random network has."""
    for shard in (*cifar10.glob("test-*"), min(cifar10.glob("train-*"))):
        pq.write_table(pq.read_table(shard).slice(0, 600), tmp_path / shard.name)
    words = {"DATA": tmp_path, "CLASSES": ",".join("abcdefghij")}
    result = cli(SAMPLE, *(words.get(word, word) for word in flags.split()), "-o", tmp_path / "p")
    assert (result.code, result.err) == (0, "")
    assert polu_export.check(tmp_path / "p", native="--native" in flags).passed
