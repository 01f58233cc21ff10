import os
import shutil
from types import SimpleNamespace

import pytest

import polu_export
from benchmarks.networks import random_nin
from polu_cli.main import run
from tests.helpers import CLASSES, ROOT, write_folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_folder(root / "train", 40)
    write_folder(root / "test", 140, seed=1)
    return root


@pytest.fixture(scope="session")
def model():
    return random_nin(classes=CLASSES, size=(16, 16), width=0.2, batch_norm=True)


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "model.pt"
    polu_export.save(model, path)
    return path


@pytest.fixture(scope="session")
def package(checkpoint, data, tmp_path_factory):
    """Every format. Tests that change it take `package_copy`."""
    folder = tmp_path_factory.mktemp("export") / "package"
    options = {"int8": True, "torchscript": True, "pt2": True, "data": data, "max_drop": 100}
    polu_export.export(checkpoint, out_dir=folder, **options)
    return folder


@pytest.fixture(scope="session")
def native_package(checkpoint, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native") / "package"
    polu_export.export(checkpoint, out_dir=folder, native=True, int8=True, data=data, max_drop=100)
    return folder


@pytest.fixture
def package_copy(package, tmp_path):
    return shutil.copytree(package, tmp_path / "package")


@pytest.fixture(scope="session")
def cifar10():
    path = ROOT.parent / "shared" / "data" / "cifar10"
    if not path.exists() and not os.environ.get("POLU_EXPORT_ALL_TESTS"):
        pytest.skip("CIFAR-10 is not in ../shared/data")
    return path


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the command in this process. An error that we did not foresee fails the test."""
    monkeypatch.setenv("POLU_EXPORT_DEBUG", "1")

    def invoke(*args):
        capfd.readouterr()
        code = run([str(arg) for arg in args])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return invoke


@pytest.fixture
def refused(cli):
    def check(cause, *args):
        result = cli(*args)
        assert result.code == 2, result
        assert cause in result.err
        assert result.err.count("\n") == 1

    return check
