"""Fine-tuning, and training the user's own network."""

import runpy
import shutil

import pytest
import torch
from PIL import Image
from torch import nn

import polu_export
from polu_export import PoLU, PoluError, Predictor, convert
from polu_export.api.evaluate import evaluate
from polu_export.api.inspect import describe
from polu_export.training.finetune.branches import bearable_drift, open_branches
from polu_export.training.optimizers import Muon
from polu_export.training.step import Stepper
from tests.helpers import UNIT, normal, write_folder

FACTORY = """
from torch import nn
def net():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 7))
"""
SMALL = {"device": "cpu", "batch_size": 16}


@pytest.fixture
def two_classes(data, tmp_path):
    for split in ("train", "test"):
        for old, new in (("red", "cherry"), ("blue", "sky")):
            shutil.copytree(data / split / old, tmp_path / "two" / split / new)
    return tmp_path / "two"


def test_from_our_checkpoint_with_a_new_head(checkpoint, model, two_classes, tmp_path):
    best = polu_export.train(two_classes, tmp_path / "run", init=checkpoint, **SMALL)
    tuned = polu_export.load(best)
    assert tuned.architecture.classes == ("cherry", "sky")
    assert torch.equal(tuned.preprocess.mean, model.preprocess.mean)
    assert evaluate(best, two_classes).top1 > 95


def test_the_users_network_trains_converts_and_exports_without_its_code(
    data, two_classes, tmp_path
):
    (code := tmp_path / "own.py").write_text(FACTORY)
    first = polu_export.train(data, tmp_path / "first", model=f"{code}:net", epochs=4, **SMALL)
    assert evaluate(first, data).top1 > 90

    torch.save(runpy.run_path(str(code))["net"]().state_dict(), tmp_path / "own.pt")
    options = {"model": f"{code}:net", "size": 16, "mean": 0.4, "std": 0.2, "activation": "polu"}
    best = polu_export.train(
        two_classes, tmp_path / "run", init=tmp_path / "own.pt", **options, **SMALL
    )
    code.unlink()
    manifest = polu_export.export(best, out_dir=tmp_path / "p")
    assert (manifest.variant, manifest.contract.mean) == ("signed", (0.4,))
    assert Predictor(tmp_path / "p").predict(two_classes / "test/sky/0.png")[0].label == "sky"
    again = polu_export.train(data, tmp_path / "again", init=best, epochs=2, **SMALL)
    assert evaluate(again, data).top1 > 60


def test_resuming_refuses_other_data(tmp_path):
    polu_export.train(write_folder(tmp_path / "d", 8), tmp_path / "run", width=0.05, epochs=1)
    shutil.copy(tmp_path / "d/red/0.png", tmp_path / "d/red/1.png")
    with pytest.raises(PoluError, match="other data"):
        polu_export.train(None, tmp_path / "run", resume=True)


def test_batch_norm_is_right_after_a_short_run(data, tmp_path):
    best = polu_export.train(data, tmp_path / "run", width=0.1, epochs=1, device="cpu")
    assert polu_export.load(best).features.norm1.running_var.sub(1).abs().max() > 0.2


def test_muon_takes_near_orthogonal_steps_downhill():
    kernel = torch.nn.Parameter(torch.zeros(8, 4, 3, 3))
    kernel.grad = torch.tensor(normal(8, 4, 3, 3)) * torch.logspace(-1, 0, 8)[:, None, None, None]
    Muon([kernel], lr=0.5, weight_decay=0).step()
    sizes = torch.linalg.svdvals(kernel.detach().flatten(1)) / 0.5
    assert 0.6 < sizes.min() <= sizes.max() < 1.25
    assert (kernel * kernel.grad).sum() < 0


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_training_takes_the_same_gradients():
    layer, x = PoLU(4, 0.4, scale=2.0), torch.tensor(normal(8, 4, 5, 5), requires_grad=True)
    leaves = [x, *layer.parameters()]
    eager, compiled = (
        torch.autograd.grad(run(x).square().sum(), leaves)
        for run in (layer, torch.compile(layer, fullgraph=True))
    )
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_run_learns(data, tmp_path, monkeypatch):
    compiled, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compiled.append(1) or real(*a, **k))
    best = polu_export.train(data, tmp_path / "run", width=0.05, epochs=6, compile=True, **SMALL)
    assert (compiled, evaluate(best, data).top1 > 90) == ([1], True)


BLIND = """
import torch
class Blind(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 7)
    def forward(self, x):
        return self.head(torch.cat([-x, x.mean(1, keepdim=True)], 1).relu().mean((2, 3)))
"""


def test_the_negative_branch_is_learned_where_only_it_sees_the_class(data, tmp_path):
    """Colour reaches only channels that ReLU cuts off. The fourth channel sees brightness."""
    (code := tmp_path / "blind.py").write_text(BLIND)
    torch.save(runpy.run_path(str(code))["Blind"]().state_dict(), tmp_path / "blind.pt")
    options = {"init": tmp_path / "blind.pt", "model": f"{code}:Blind", "size": 16, **UNIT, **SMALL}
    options |= {"epochs": 18, "batch_size": 4, "learning_rate": 0.003}  # as with many pictures
    own = polu_export.train(data, tmp_path / "own", **options)
    polu = polu_export.train(data, tmp_path / "polu", activation="polu", **options)
    assert evaluate(own, data).top1 < 50 < 90 < evaluate(polu, data).top1
    assert describe(polu).exponents[0].negative_share > 0.15


@pytest.mark.parametrize("drift", [0.1, 0.8])
def test_branches_open_as_far_as_the_features_may_move(drift):
    torch.manual_seed(0)
    layers = [m for _ in range(6) for m in (nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.ReLU())]
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network, x = convert(nn.Sequential(body, nn.Linear(8, 2))), torch.tensor(normal(16, 8, 8, 8))
    open_branches(network, list(network[0][1:12:2]), x, drift)
    before, after = body(x), network[0](x)
    moved = (after - before).norm() / (before - before.mean(0)).norm()
    assert moved.item() == pytest.approx(drift, rel=0.05)


def test_a_kept_head_that_is_too_sure_is_tempered_before_the_first_step(data, tmp_path):
    sure = polu_export.load(polu_export.train(data, tmp_path / "first", width=0.1, **SMALL))
    for parameter in sure.classifier.parameters():
        parameter.data *= 16
    polu_export.save(sure, tmp_path / "sure.pt")
    losses = []
    for source in (tmp_path / "first" / "model.pt", tmp_path / "sure.pt"):
        options = {"init": source, "epochs": 1, "report": lambda row: losses.append(row.train_loss)}
        polu_export.train(data, tmp_path / source.stem, **options, **SMALL)
    assert losses[1] == pytest.approx(losses[0], abs=0.03)


def test_a_run_opens_branches_further_the_more_it_can_make_up_for():
    few, many = bearable_drift(0.003 * 0.2**2, 30), bearable_drift(0.003, 1000)
    assert (few, many, bearable_drift(0.04, 10_000)) == (0.1, 0.75, 0.8)


def test_a_last_layer_is_kept_only_if_it_fits(data, tmp_path):
    first = polu_export.train(data, tmp_path / "first", width=0.1, **SMALL)
    for old, new in (("red", "green"), ("green", "blue"), ("blue", "red")):
        shutil.copytree(data / "train" / old, tmp_path / "shifted" / new)
    before = polu_export.load(first).classifier.weight
    for folder, kept in ((data / "train", True), (tmp_path / "shifted", False)):
        tuned = polu_export.train(folder, tmp_path / str(kept), init=first, epochs=1, **SMALL)
        likeness = torch.cosine_similarity(polu_export.load(tuned).classifier.weight, before)
        assert (likeness.min() > 0.999, evaluate(tuned, folder).top1 > 90) == (kept, True)


@pytest.mark.parametrize(
    ("recipe", "errors", "last_is_kept"),
    [("finetune", [25, 33], True), ("finetune", [25, 42], False), ("short", [25, 33], False)],
)
def test_fine_tuning_keeps_an_early_epoch_only_if_it_leads_beyond_chance(
    checkpoint, data, tmp_path, monkeypatch, recipe, errors, last_is_kept
):
    """Twelve pictures are held out, so the standard error at 25% is 12.5 points."""
    scripted = iter(errors)
    monkeypatch.setattr(Stepper, "error", lambda *_: next(scripted))
    polu_export.train(data, tmp_path, init=checkpoint, recipe=recipe, epochs=2, **SMALL)
    kept, last = (polu_export.load(tmp_path / name) for name in ("model.pt", "last.pt"))
    assert torch.equal(kept.features.conv1.weight, last.features.conv1.weight) == last_is_kept


def test_a_trained_network_with_a_view_exports_to_torchscript(data, tmp_path):
    (code := tmp_path / "own.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(768, 3)\n"
        "    def forward(self, x): return super().forward(x.reshape(x.size(0), -1))\n"
    )
    best = polu_export.train(data, tmp_path / "run", model=f"{code}:Net", epochs=1, **SMALL)
    assert polu_export.export(best, out_dir=tmp_path / "p", torchscript=True).parity.passed


def test_a_run_resumes_without_its_source_or_with_its_code_elsewhere(data, tmp_path):
    def interrupt(epoch):
        raise KeyboardInterrupt

    (code := tmp_path / "own.py").write_text(FACTORY)
    torch.save(runpy.run_path(str(code))["net"]().state_dict(), weights := tmp_path / "own.pt")
    options = {"init": weights, "model": f"{code}:net", "size": 16, "epochs": 2, **UNIT, **SMALL}
    polu_export.train(data, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        polu_export.train(data, tmp_path / "broken", report=interrupt, **options)
    weights.unlink()
    moved = f"{code.rename(tmp_path / 'moved.py')}:net"
    polu_export.train(None, tmp_path / "broken", resume=True, model=moved, device="cpu")
    whole, broken = (torch.load(tmp_path / name / "last.pt") for name in ("whole", "broken"))
    torch.testing.assert_close(broken["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_fine_tuning_ends_with_calibrated_probabilities_and_a_plot(checkpoint, data, tmp_path):
    source = polu_export.train(data, tmp_path / "first", width=0.1, **SMALL)
    (tmp_path / "d").mkdir()
    for split, folder in (("train", "train"), ("val", "test")):
        (tmp_path / "d" / split).symlink_to(data / folder)
    best = polu_export.train(tmp_path / "d", tmp_path / "run", init=source, epochs=1, **SMALL)
    kept, plain = (evaluate(path, data) for path in (best, best.with_name("last.pt")))
    assert (kept.top1, kept.calibration_error < 2 < plain.calibration_error) == (plain.top1, True)
    assert Image.open(best.with_name("curves.png")).width > 100
