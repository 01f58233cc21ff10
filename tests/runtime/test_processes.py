"""A `Predictor` where servers put it, and a library that leaves the process as it was."""

import io
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

from polu_export import PoluError, Predictor
from polu_export.util import machine

BATCH = np.random.default_rng(0).integers(0, 256, (9, 3, 16, 16), np.uint8)


@pytest.fixture(params=["fast", "native-int"])
def predictor(request, native_package):
    return Predictor(native_package, request.param, threads=2)


def both(predictor):
    return np.concatenate([predictor.logits(BATCH[:1]), predictor.logits(BATCH)])


def test_fork(predictor):
    expected, context = both(predictor), multiprocessing.get_context("fork")

    def child():
        same = (both(predictor) == expected).all()
        predictor.close()
        sys.exit(0 if same else 1)

    (process := context.Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0
    assert (both(predictor) == expected).all()


def test_it_pickles_by_its_path(predictor):
    content = pickle.dumps(predictor)
    assert len(content) < 1000
    assert (both(pickle.loads(content)) == both(predictor)).all()


def test_close_ends_its_threads(predictor):
    before = set(threading.enumerate())
    with predictor:
        both(predictor)
    assert set(threading.enumerate()) <= before
    with pytest.raises(PoluError, match="closed"):
        predictor.logits(BATCH)


def test_bytes_and_files(predictor, data):
    content = (path := data / "test" / "red" / "0.png").read_bytes()
    assert predictor.predict(content) == predictor.predict(io.BytesIO(content))
    assert predictor.predict(content) == predictor.predict(path)


@pytest.mark.parametrize(
    ("line", "files", "asked", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, "", 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "100", "cpu/cpu.cfs_period_us": "100"}, "8", 1),
        ("0::/", {"cpu.max": "max 100000"}, "5,2", 5),
        ("0::/", {}, "many", 64),
    ],
)
def test_the_default_number_of_threads(tmp_path, monkeypatch, line, files, asked, cores):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert machine.usable_cores() == cores


UNCHANGED = """
import logging, sys, warnings, torch, polu_export
import torch._dynamo, torch.onnx, polu_export.api.export  # Other libraries add filters on import.
torch.set_num_threads(3)
state = lambda: (logging.root.manager.disable, logging.root.level, warnings.filters[:],
                 torch.get_num_threads(), torch.get_rng_state().tolist())
before = state()
polu_export.export(sys.argv[1], out_dir=sys.argv[2], torchscript=True, onnx=True)
polu_export.check(sys.argv[2], threads=1)
polu_export.train(sys.argv[3], sys.argv[2] + ".run", width=0.05, epochs=1, device="cpu")
assert state() == before
"""


def test_the_library_leaves_the_process_as_it_found_it(checkpoint, data, tmp_path):
    command = [sys.executable, "-c", UNCHANGED, checkpoint, tmp_path / "p", data]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]


def test_a_thread_that_outlives_the_main_one_is_served(package):
    code = """
import sys, threading, numpy
from polu_export import Predictor
predictor = Predictor(sys.argv[1], threads=2)
def serve():
    threading.main_thread().join()
    pictures = numpy.zeros((4, 16, 16, 3), "uint8")
    print(len(predictor.logits(pictures.swapaxes(1, 3))), len([*predictor.predict_many(pictures)]))
threading.Thread(target=serve).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code, package], timeout=60) == b"4 4\n"
