"""Checkpoints as people save them give the clean checkpoint's logits, or name what to pass."""

import argparse
import collections
import copy
import os
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import polu_export
from polu_export import PoLU, PoluError

X = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class AttributeDict(dict):
    pass


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def beside_optimizer(model, state):
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    extras = {"args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")), "best": np.float64(0.9)}
    return {
        "model": state,
        "optimizer": optimizer.state_dict(),
        "rng": torch.get_rng_state(),
        **extras,
    }


FORMS = {
    "bare": lambda _, s: s,
    "beside an optimiser": beside_optimizer,
    "nested twice": lambda _, s: {
        "checkpoint": {"net": s},
        "log": collections.defaultdict(list, a=[1]),
    },
    "in a list": lambda _, s: [s, 3],
    "lightning": lambda _, s: {
        "state_dict": prefixed(s, "model."),
        "pytorch-lightning_version": "2.6.0",
        "hyper_parameters": AttributeDict(lr=0.1),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
    },
    "wrapped": lambda _, s: prefixed(s, "_orig_mod.module."),
    "compiled in part": lambda _, s: {
        k.replace("features.", "features._orig_mod."): v for k, v in s.items()
    },
    "the same weights twice": lambda _, s: {"model": s, "ema": s},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(model, tmp_path, form):
    torch.save(FORMS[form](model, model.state_dict()), tmp_path / "m.ckpt")
    assert torch.equal(polu_export.load(tmp_path / "m.ckpt")(X), model(X))


def test_safetensors_and_the_old_format(model, tmp_path):
    save_file(model.state_dict(), tmp_path / "a.bin")
    old = {
        "state_dict": model.state_dict(),
        "args": argparse.Namespace(lr=1),
        "best": np.float32(1),
    }
    torch.save(old, tmp_path / "b.pth", _use_new_zipfile_serialization=False)
    for name in ("a.bin", "b.pth"):
        assert torch.equal(polu_export.load(tmp_path / name)(X), model(X))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(model, tmp_path, dtype):
    torch.save({k: v.to(dtype) for k, v in model.state_dict().items()}, tmp_path / "m.pt")
    assert torch.equal(
        polu_export.load(tmp_path / "m.pt")(X), copy.deepcopy(model).to(dtype).float()(X)
    )


def test_tensors_saved_from_a_gpu(model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    torch.save(model.state_dict(), tmp_path / "m.pt")
    assert b"cuda:1" in (tmp_path / "m.pt").read_bytes()
    assert torch.equal(polu_export.load(tmp_path / "m.pt")(X), model(X))


def test_our_checkpoint_is_plain_data(checkpoint):
    content = torch.load(checkpoint, weights_only=True)
    assert (content["version"], content["architecture"]["variant"]) == (3, "signed")


def test_raw_or_averaged_is_never_guessed(model, tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(model)
    averaged.module.classifier.bias.data += 1
    torch.save(
        {"model": model.state_dict(), "ema": averaged.state_dict()}, path := tmp_path / "m.pt"
    )
    with pytest.raises(PoluError, match="--weights model or --weights ema"):
        polu_export.load(path)
    assert torch.equal(polu_export.load(path, weights="ema")(X), averaged(X))
    assert torch.equal(polu_export.load(path, weights="model")(X), model(X))
    torch.save({"model": model.state_dict(), "ema": {"shadow": list(model.parameters())}}, path)
    with pytest.raises(PoluError, match="--weights model"):
        polu_export.load(path)


def own():
    return nn.Sequential(nn.Linear(4, 3), PoLU(3))


def test_what_is_left_open_names_its_flag(tmp_path):
    state, path = own().state_dict(), tmp_path / "m.pt"
    del state["1.mirrored"]
    torch.save(state, path)
    with pytest.raises(PoluError, match="--model"):
        polu_export.load(path)
    with pytest.raises(PoluError, match="--variant"):
        polu_export.load(path, own())
    with pytest.raises(PoluError, match="other variant"):
        polu_export.load(path, own(), variant="mirrored")
    assert torch.equal(polu_export.load(path, own(), variant="signed")[0].weight, state["0.weight"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "0.bias"}, "0.bias"),
        (lambda s: s | {"2.weight": torch.ones(2)}, "2.weight"),
        (lambda s: s | {"0.bias": torch.ones(9)}, "size mismatch"),
        (lambda s: prefixed(s, "backbone.") | {"head.weight": torch.ones(2)}, "--weights backbone"),
        (lambda s: s | {"0.weight": torch.ones(1).expand(10**5, 10**5)}, "2 GB"),
    ],
)
def test_weights_load_strictly(tmp_path, change, cause):
    torch.save(change(own().state_dict()), tmp_path / "m.pt")
    with pytest.raises(PoluError, match=cause):
        polu_export.load(tmp_path / "m.pt", own())


@pytest.mark.parametrize("call", [os.mkdir, pathlib.Path.mkdir])
@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_checkpoint_runs(cli, tmp_path, call, zipped):
    class Trap:
        def __reduce__(self):
            return call, (tmp_path / "ran",)

    torch.save({"trap": Trap()}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert cli(tmp_path / "m.pt", "-o", tmp_path / "out").code == 2
    assert not (tmp_path / "ran").exists()


def edited(change):
    def write(path, checkpoint):
        content = torch.load(checkpoint)
        change(content)
        torch.save(content, path)

    return write


def sparse(path, _):
    with path.open("wb") as file:
        file.write(b"\x08\x08")
        file.truncate(2**31 + 1)


def foreign_zip(path, _):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("word/document.xml", "")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda p, _: None, "does not exist"),
        (lambda p, _: p.mkdir(), "not a file"),
        (lambda p, _: p.touch(), "empty"),
        (lambda p, c: p.write_bytes(c.read_bytes()[:-500]), "cut off"),
        (lambda p, _: p.write_text("hello"), "not a torch"),
        (lambda p, _: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda p, _: p.write_text("\n<!DOCTYPE html><title>404</title>"), "HTML page"),
        (lambda p, _: torch.save(own(), p), "model.state_dict()"),
        (lambda p, _: torch.save({"model": own(), "epoch": 3}, p), "whole pickled model"),
        (lambda p, _: torch.save({"epoch": 3}, p), "no tensors"),
        (foreign_zip, "zip archive"),
        (sparse, "2 GB"),
        (edited(lambda c: c.update(version=99)), "upgrade"),
        (edited(lambda c: c["architecture"].update(width=1e6)), "width"),
        (edited(lambda c: c["state_dict"]["features.conv2.weight"].fill_(np.nan)), "conv2.weight"),
        (edited(lambda c: c["state_dict"]["features.act3.raw_exponent"][1].zero_()), "above 0"),
    ],
)
def test_bad_files(refused, checkpoint, tmp_path, write, cause):
    write(tmp_path / "m.pt", checkpoint)
    refused(cause, tmp_path / "m.pt", "--onnx", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
