import json

import pytest
import torch

import polu_export
from polu_cli import export
from polu_export import PoluError
from polu_export.data.open import open_dataset
from polu_export.training import options
from polu_export.training.paper.experiments import EXPERIMENTS
from tests.helpers import pixels_of


def test_eval_agrees_with_a_count_by_hand(cli, model, checkpoint, package, data):
    dataset = open_dataset(data, "test")
    pixels = torch.tensor(pixels_of(dataset, (16, 16)))
    top1 = 100 * (model(pixels / 255).argmax(1).numpy() == dataset.labels).mean()
    for target in ([checkpoint], [package], [package / "model.pt2"], [package, "--file", "onnx"]):
        result = json.loads(cli("eval", *target, "--data", data, "--json").out)
        assert (result["images"], result["top1"], result["top5"]) == (420, pytest.approx(top1), 100)


def test_bench_covers_every_file(cli, package, data):
    arguments = ("bench", package, "--data", data, "--limit", 20, "--seconds", 0, "--batch", 3)
    results = json.loads(cli(*arguments, "--json").out)
    assert len(results) == 5
    for result in results:
        assert result["size"] == (package / result["file"]).stat().st_size
        assert 0 < result["median_ms"] <= result["p99_ms"]
        assert result["accuracy"]["images"] == 20
    assert "top-1" in cli(*arguments, "--file", "int8").out


def test_inspect_tells_one_story(cli, model, checkpoint, package, tmp_path):
    (alone := tmp_path / "alone.onnx").write_bytes((package / "model.onnx").read_bytes())
    for target in (checkpoint, package, alone):
        found = json.loads(cli("inspect", target, "--json").out)
        assert (found["variant"], len(found["exponents"])) == ("signed", 8)
        assert found["exponents"][0]["mean"] == pytest.approx(
            model.features.act1.exponent.mean().item()
        )
        assert "[batch, 3, 16, 16]" in found["input"]


def test_each_flag_of_export_is_a_keyword(checkpoint, tmp_path):
    """A wrong value is refused by name, so the keyword was understood."""
    keywords = {option.name for option in export.command.params} - {"source", "output"}
    assert {"weights", "model", "variant", "int8", "resize"} < keywords
    with pytest.raises(PoluError, match=r"there is no option named typo$"):
        polu_export.export(checkpoint, out_dir=tmp_path, typo=1, **dict.fromkeys(keywords))


def test_the_experiments_that_help_lists_exist():
    assert (*EXPERIMENTS, "rivals") == options.EXPERIMENTS


def test_int8_without_data_is_refused(refused, checkpoint, tmp_path):
    refused("--data", checkpoint, "--int8", "-o", tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
