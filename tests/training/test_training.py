import csv
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import polu_export
from polu_export import PoluError
from polu_export.api.evaluate import evaluate
from polu_export.training import loop
from polu_export.training.augment import crop_and_flip
from polu_export.training.hardware import claim_hardware
from polu_export.training.objective import Objective
from polu_export.training.step import Stepper
from tests.helpers import settings_for, write_folder

SMALL = {"width": 0.05, "batch_size": 16, "epochs": 3, "device": "cpu"}
FLAGS = ["--width", "0.05", "--batch-size", "16", "--device", "cpu"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def same_weights(one, other, name="last.pt"):
    a, b = (torch.load(folder / name)["state_dict"] for folder in (one, other))
    return all(torch.equal(a[key], b[key]) for key in a)


def test_it_learns_and_never_overwrites_a_run(cli, refused, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        result = cli("train", "--data", data, *FLAGS, "--epochs", 6, "--seed", seed)
        assert (result.code, result.err) == (0, "")
    first, second = sorted((tmp_path / "runs").iterdir())
    assert evaluate(first / "model.pt", data).top1 > 90
    assert not same_weights(first, second)
    rows = list(csv.DictReader((first / "metrics.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == list("123456")
    refused("--resume", "train", "--data", data, "-o", first)
    refused("cannot resume with 9", "train", "--resume", "--epochs", 9)
    refused(
        "only to --activation polu",
        "train",
        "--data",
        data,
        "--activation",
        "elu",
        "--exact-gradient",
    )


def test_the_test_split_is_never_read(data, tmp_path):
    (tmp_path / "data" / "test" / "red").mkdir(parents=True)
    (tmp_path / "data" / "test" / "red" / "0.png").write_text("unreadable")
    (tmp_path / "data" / "train").symlink_to(data / "train")
    assert polu_export.train(tmp_path / "data", tmp_path / "run", **SMALL).exists()


@pytest.mark.parametrize("recipe", ["long", "paper"])
def test_resuming_in_mid_epoch_ends_with_the_same_weights(data, tmp_path, monkeypatch, recipe):
    polu_export.train(data, tmp_path / "whole", recipe=recipe, **SMALL)
    step, calls = Stepper.step, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(Stepper, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        polu_export.train(data, tmp_path / "broken", recipe=recipe, **SMALL)
    polu_export.train(None, tmp_path / "broken", resume=True, device="cpu")
    assert len(calls) == 3 * 6 + 1
    for name in ("last.pt", "model.pt"):
        assert same_weights(tmp_path / "whole", tmp_path / "broken", name)


def test_resuming_after_kill_9(data, tmp_path):
    polu_export.train(data, tmp_path / "whole", **SMALL | {"epochs": 12})
    command = [
        sys.executable,
        "-m",
        "polu_cli",
        "train",
        "--data",
        data,
        "-o",
        tmp_path / "killed",
        *FLAGS,
    ]
    with subprocess.Popen(
        [*command, "--epochs", "12"], env=ONE_THREAD, stdout=subprocess.DEVNULL
    ) as process:
        while not (tmp_path / "killed" / "last.pt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    polu_export.train(None, tmp_path / "killed", resume=True, device="cpu")
    assert same_weights(tmp_path / "whole", tmp_path / "killed")


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    with pytest.raises(PoluError, match=r"non-finite.*--learning-rate.*last\.pt"):
        polu_export.train(
            data, tmp_path, recipe="paper", activation="elu", learning_rate=1e4, **SMALL
        )
    assert all(p.isfinite().all() for p in polu_export.load(tmp_path / "last.pt").parameters())


def test_it_trains_without_a_compiler(data, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch, "compile", None)
    assert polu_export.train(data, tmp_path, compile=True, **SMALL).exists()


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_training_graph_is_the_network(data, bfloat16):
    settings = settings_for(data, width=0.1, augment=False)
    model, labels = polu_export.NIN(settings.architecture), torch.arange(16) % 3
    pixels = torch.randint(256, (16, 3, 16, 16), dtype=torch.uint8)
    expected = torch.nn.functional.cross_entropy(model(pixels / 255), labels, label_smoothing=0.1)
    loss, _ = Objective(model, settings, bfloat16)(pixels, labels)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=2e-2 if bfloat16 else 1e-4)
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_augmentation_shifts_and_flips():
    torch.manual_seed(0)
    image = torch.arange(1.0, 33).reshape(1, 2, 4, 4)
    padded = torch.nn.functional.pad(image[0], [1] * 4)
    crops = [padded[:, i : i + 4, j : j + 4] for i in range(3) for j in range(3)]
    expected = {str(view.tolist()) for crop in crops for view in (crop, crop.flip(2))}
    assert {str(view.tolist()) for view in crop_and_flip(image.repeat(500, 1, 1, 1), 1)} == expected


def test_two_processes_make_the_steps_of_one(data, tmp_path):
    flags = [*FLAGS, "--epochs", "1", "--recipe", "paper", "--no-augment", "--activation", "elu"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    script = tmp_path / "no_dropout.py"  # Each process would draw its own dropout.
    script.write_text(
        "from polu_export.training.recipes import RECIPES\nRECIPES['paper']['dropout'] = 0.0\n"
        "from polu_cli.main import main\nmain()\n"
    )
    command = [*launch, script, "train", "--data", data, "-o", tmp_path / "two", *flags]
    done = subprocess.run(
        command, capture_output=True, text=True, env=ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 1") == 1
    options = {
        "recipe": "paper",
        "augment": False,
        "activation": "elu",
        "dropout": 0.0,
        "epochs": 1,
    }
    polu_export.train(data, tmp_path / "one", **SMALL | options)
    one, two = (
        polu_export.load(tmp_path / name / "last.pt").state_dict() for name in ("one", "two")
    )
    torch.testing.assert_close(one, two, atol=1e-3, rtol=1e-3)


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(PoluError, match="no GPU"), claim_hardware("cuda"):
        pass


def test_compare_writes_tables_and_resumes(cli, refused, data, tmp_path):
    common = (
        "compare",
        "-o",
        tmp_path,
        "--cifar10",
        data,
        "--experiment",
        "variant",
        "--device",
        "cpu",
    )
    common += ("--recipe", "short", "--width", 0.05, "--jobs", 2)
    assert cli(*common, "--epochs", 1, "--seeds", 1).out.count("test error") == 2
    assert cli(*common, "--epochs", 1, "--seeds", 2).out.count("test error") == 2
    tables = (tmp_path / "README.md").read_text()
    assert tables.count("(2)") == 3
    assert "*7.84*" in tables
    assert len(list(tmp_path.glob("*.png"))) == 3
    refused("same flags", *common, "--epochs", 2)
    other = shutil.copytree(data, tmp_path / "other")
    again = (*common, "--epochs", 1, "--seeds", 3, "--cifar10", other)
    shutil.rmtree(other / "test")
    write_folder(other / "test", 140, seed=2)
    refused("other cifar10 data", *again)
