"""Training on CUDA. These are the only tests that need a GPU."""

import runpy

import pytest
import torch

import polu_export
from polu_export.api.evaluate import evaluate
from tests.training.test_transfer import FACTORY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SMALL = {"batch_size": 16, "device": "cuda"}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_learns_and_its_result_opens_on_the_cpu(data, tmp_path, compiled):
    best = polu_export.train(data, tmp_path, width=0.1, epochs=6, compile=compiled, **SMALL)
    assert evaluate(best, data).top1 > 90


@pytest.mark.parametrize("recipe", ["long", "paper"])
def test_resuming_ends_with_the_same_weights(data, tmp_path, recipe):
    def interrupt(epoch):
        raise KeyboardInterrupt

    options = SMALL | {"recipe": recipe, "width": 0.1, "epochs": 3}
    polu_export.train(data, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        polu_export.train(data, tmp_path / "broken", report=interrupt, **options)
    polu_export.train(None, tmp_path / "broken", resume=True, device="cuda")
    whole, broken = (torch.load(tmp_path / name / "last.pt") for name in ("whole", "broken"))
    torch.testing.assert_close(broken["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_the_users_network_is_fine_tuned_with_polu_and_then_again(data, tmp_path):
    (code := tmp_path / "own.py").write_text(FACTORY)
    torch.save(runpy.run_path(str(code))["net"]().state_dict(), tmp_path / "own.pt")
    options = {"model": f"{code}:net", "size": 16, "mean": 0.4, "std": 0.2, "activation": "polu"}
    best = polu_export.train(data, tmp_path / "run", init=tmp_path / "own.pt", **options, **SMALL)
    again = polu_export.train(data, tmp_path / "again", init=best, epochs=2, **SMALL)
    assert min(evaluate(best, data).top1, evaluate(again, data).top1) > 90


def test_our_checkpoint_is_fine_tuned(checkpoint, data, tmp_path):
    best = polu_export.train(data, tmp_path, init=checkpoint, learning_rate=0.03, **SMALL)
    assert evaluate(best, data).top1 > 90
