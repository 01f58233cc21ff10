"""The paper's recipe, and the order of its comparison."""

import json

import numpy as np
import pytest
import torch

import polu_export
from polu_export import PoluError
from polu_export.models.nin import NIN
from polu_export.models.preprocessing import PixelWhiten
from polu_export.training.hardware import Hardware
from polu_export.training.optimizers import build_optimizers
from polu_export.training.paper.claim import claim
from polu_export.training.paper.experiments import list_trials
from polu_export.training.prepare import _should_compile
from tests.helpers import settings_for


def test_whitening_keeps_the_scale_of_pixels():
    rng = np.random.default_rng(0)
    smooth = rng.normal(size=(600, 3, 4, 4)).cumsum(2).cumsum(3) * rng.uniform(
        5, 30, (600, 1, 1, 1)
    )
    pixels = (128 + smooth).clip(0, 255).astype(np.uint8)
    rows = pixels.reshape(600, -1) - pixels.reshape(600, -1).mean(0)
    rows -= rows.mean(1, keepdims=True)
    deviation = rows.std(1, keepdims=True)
    assert deviation.min() < 40 < deviation.max()
    rows *= deviation.mean() / np.maximum(deviation, 40)
    values, vectors = np.linalg.eigh(rows.T @ rows / 600)
    roots = np.sqrt(values.clip(0))
    expected = rows @ (vectors * (np.sqrt(values.mean()) / np.maximum(roots, 10))) @ vectors.T
    whiten = PixelWhiten(48)
    whiten.fit(torch.tensor(pixels))
    found = whiten(torch.tensor(pixels) / 255).flatten(1).numpy()
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert found.std() > 10


def test_each_epochs_rate(data):
    settings = settings_for(data, recipe="paper")
    rates = [0.04 * settings.rate((epoch + 0.5) / 103) for epoch in range(settings.epochs)]
    assert rates == pytest.approx([0.002, 0.01, 0.02] + [0.04] * 80 + [0.004] * 10 + [0.0004] * 10)


def test_each_parameters_rate(data):
    settings = settings_for(data, recipe="paper", width=0.05)
    model = NIN(settings.architecture)
    (optimizer,) = build_optimizers(model, settings)
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    for name, rate in {
        "features.conv1.weight": 0.04,
        "features.conv1.bias": 0.4,
        "features.act1.raw_exponent": 0.04,
        "classifier.weight": 0.00004,
        "classifier.bias": 0.0004,
    }.items():
        group = groups[model.get_parameter(name)]
        assert (group["lr"], group["weight_decay"]) == (pytest.approx(rate), 5e-4)


def test_a_run_starts_with_hes_weights_and_exports(data, tmp_path):
    options = {"recipe": "paper", "width": 0.25, "epochs": 1, "learning_rate": 1e-9}
    path = polu_export.train(data, tmp_path / "run", device="cpu", **options)
    model = polu_export.load(path)
    for layer, gain in ((model.features.conv4, 1), (model.classifier, 0.1)):
        spread = gain * (2 / layer.weight[0].numel()) ** 0.5
        assert layer.weight.std().item() == pytest.approx(spread, rel=0.2)
    polu_export.export(path, out_dir=tmp_path / "package")
    assert polu_export.check(tmp_path / "package", path).passed


def test_the_trials_that_test_the_paper_come_first():
    trials = [(t.network, t.column, t.seed) for t in list_trials((), (), 2)]
    table = [(n, column, 0) for column in ("C10+", "C10") for n in ("relu", "prelu", "polu")]
    assert trials[:6] == table
    order = [("elu", "C10+", 0), ("relu", "C10+", 1), ("shared", "C10+", 0), ("relu", "C100+", 0)]
    assert sorted(order, key=trials.index) == order


@pytest.mark.parametrize(
    ("device", "activation", "images", "compiles"),
    [
        ("cpu", "polu", 50_000, False),
        ("cpu", "prelu", 50_000, True),
        ("cpu", "prelu", 500, False),
        ("cuda", "polu", 50_000, True),
    ],
)
def test_a_run_compiles_only_where_it_pays(data, device, activation, images, compiles):
    settings = settings_for(data, recipe="paper", activation=activation)
    assert (
        _should_compile(settings, images, Hardware(torch.device(device), False, True)) is compiles
    )


def test_a_folder_of_an_earlier_recipe_is_not_continued(tmp_path):
    (tmp_path / "comparison.json").write_text(json.dumps({"recipe": "paper"}))
    with pytest.raises(PoluError, match="another release's recipes"):
        claim(tmp_path, {"recipe": "paper"}, {})
