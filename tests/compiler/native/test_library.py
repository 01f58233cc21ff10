"""The library as a C programmer and as a server meet it."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch

import polu_export
from benchmarks.faults import FLOAT_FAULTS, reseal, seed_fault, wrong_variant
from polu_export import PoluError, Predictor
from polu_export.compiler.native.emulation import find_emulator
from polu_export.package.targets import TARGETS
from polu_export.runtime.backends.native import Library
from tests.helpers import CLASSES, ROOT, needs, picture

FILES = ("model.native.so", "model.native-int.so")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


@pytest.fixture
def inputs(native_package):
    return np.load(native_package / "golden.npz")["input"]


def build_sample(package, name, folder, cc="cc"):
    picture(1, np.random.default_rng(0)).save(folder / "picture.ppm")
    command = [cc, "-Wall", "-Werror", ROOT / "samples" / "classify.c", "-I", package]
    subprocess.run(
        [*command, package / name, f"-Wl,-rpath,{package}", "-o", folder / "c"], check=True
    )
    return [folder / "c", folder / "picture.ppm"]


def answer(package, name, command):
    best = Predictor(package, name).predict(command[-1])[0]
    return f"{best.index} {best.label}\n"


@pytest.mark.parametrize("name", FILES)
def test_the_c_sample(native_package, name, tmp_path):
    command = build_sample(native_package, name, tmp_path)
    assert subprocess.check_output(command, text=True) == answer(native_package, name, command)


@pytest.mark.parametrize("name", FILES)
def test_it_needs_only_libc_and_offers_only_its_own_names(native_package, name):
    listing = subprocess.check_output(["readelf", "-d", native_package / name], text=True)
    assert set(re.findall(r"NEEDED.*\[(\w+)", listing)) <= {"libc", "libpthread"}
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", native_package / name])
    assert all(line.split()[-1].lower().startswith(b"polu_") for line in symbols.splitlines())
    assert os.fsencode(native_package.parent.parent) not in (native_package / name).read_bytes()


@on_x86
@pytest.mark.parametrize("name", FILES)
def test_older_cpus(native_package, name, tmp_path):
    command = [
        needs("qemu-x86_64"),
        "-cpu",
        "Haswell",
        *build_sample(native_package, name, tmp_path),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == answer(native_package, name, command)
    command[2] = "Nehalem"
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "too old" in done.stderr


@on_x86
def test_aarch64(checkpoint, data, refused, tmp_path):
    cc, folder = needs("aarch64-linux-gnu-gcc"), tmp_path / "p"
    needs("qemu-aarch64")
    options = {"native": True, "int8": True, "data": data, "max_drop": 100, "target": "aarch64"}
    manifest = polu_export.export(checkpoint, out_dir=folder, **options)
    for name in FILES:
        assert manifest.parity.file(name).logits[-1].inputs == "emulated"
    command = [*find_emulator(TARGETS["aarch64"]), *build_sample(folder, FILES[0], tmp_path, cc)]
    assert subprocess.check_output(command, text=True) == answer(folder, "fast", command)
    refused("for Linux on aarch64", "check", folder, "--native")
    assert polu_export.check(folder).passed


def test_the_c_interface(native_package, inputs):
    calls = ctypes.CDLL(str(native_package / FILES[0]))
    calls.polu_class_name.restype = ctypes.c_char_p
    names = [calls.polu_class_name(ctypes.c_size_t(i)) for i in (0, 1, 2, 3, 2**40)]
    assert names == [*(name.encode() for name in CLASSES), None, None]
    x, y = np.append(np.float32(0), inputs[:3])[1:], np.full(11, 7, np.float32)  # Not aligned.
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, y[1:])]
    for batch, threads, code in ((0, 1, 0), (1, 0, 1), (3, 10**6, 0)):
        assert calls.polu_run(*pointers, ctypes.c_size_t(batch), threads) == code
    assert calls.polu_run(None, None, ctypes.c_size_t(1), 1) == 1
    assert (y[0], y[-1]) == (7, 7)
    assert (y[1:-1] == Predictor(native_package, "native").logits(inputs[:3]).ravel()).all()


@pytest.mark.parametrize("name", FILES)
def test_many_threads_at_any_batch_size(native_package, inputs, name):
    content = (native_package / name).read_bytes()
    libraries = [Library(content, threads) for threads in (1, 2, 3)]
    expected = libraries[0](inputs)

    def call(i):
        rows = slice(i % 5, i % 5 + 1 + i % 7)
        return (libraries[i % 3](inputs[rows]) == expected[rows]).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(600)))


def test_nothing_loads_a_library_unasked(native_package, cli, data, monkeypatch):
    def loaded(*_):
        raise PoluError("it was loaded")

    monkeypatch.setattr("polu_export.runtime.backends.native._Loaded", loaded)
    assert Predictor(native_package).file == "model.fast.onnx"
    for command in (["check"], ["bench", "--seconds", 0]):
        result = cli(command[0], native_package, *command[1:])
        assert (result.code, result.out.count("not run")) == (0, 2)
        assert "it was loaded" in cli(command[0], native_package, *command[1:], "--native").err
    assert (
        cli("inspect", native_package).code == cli("eval", native_package, "--data", data).code == 0
    )


def test_both_files_pass_the_gate(native_package, checkpoint, data):
    for against in (None, checkpoint):
        report = polu_export.check(native_package, against, native=True, data=data)
        assert report.passed
        assert [len(report.file(name).layers) > 9 for name in FILES] == [True, True]


def test_a_damaged_library_is_never_loaded(native_package, refused, tmp_path):
    folder = shutil.copytree(native_package, tmp_path / "p")
    (folder / FILES[0]).write_bytes((folder / FILES[0]).read_bytes()[::-1])
    refused("checksum", "check", folder)
    refused("checksum", "predict", folder, "x.png", "--file", "native")
    reseal(folder, FILES[0])
    refused("not for this machine", "check", folder, "--native")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((FILES[0], fault) for fault in FLOAT_FAULTS[:3] + FLOAT_FAULTS[5:7]),
        (FILES[1], wrong_variant),
    ],
)
def test_seeded_faults_are_caught_and_located(native_package, name, fault, tmp_path):
    folder = shutil.copytree(native_package, tmp_path / "p")
    layer = seed_fault(folder, name, fault, 0)
    report = polu_export.check(folder, files=[name])
    assert not report.passed
    wrong = report.file(name).first_fault
    assert layer in (wrong.name, *wrong.includes)


def test_an_exponent_that_no_input_reaches_is_tested(checkpoint, tmp_path):
    network = polu_export.load(checkpoint)
    network.features.norm2.bias.data[0] = 50  # The channel never falls below zero.
    polu_export.export(network, out_dir=tmp_path / "p", native=True)

    def fault(graph, random):
        node = next(node for node in graph if node.outputs[0].name == "features.act2")
        exponents = node.inputs[1].const_value.numpy().copy()
        exponents[0] *= 1.01
        node.inputs[1].const_value = ir.tensor(exponents)

    seed_fault(tmp_path / "p", FILES[0], fault, 0)
    wrong = polu_export.check(tmp_path / "p", native=True).file(FILES[0]).first_fault
    assert (wrong.name, wrong.channel) == ("features.act2", 0)


def test_what_to_install_is_named(checkpoint, refused, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-cc")
    refused("no-such-cc is not installed", checkpoint, "--native", "-o", tmp_path / "p")
    for name in [name for name in sys.modules if name.startswith("polu_export.compiler.native")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "halide", None)
    refused("polu-export[native]", checkpoint, "--native", "-o", tmp_path / "p")
    assert not list(tmp_path.iterdir())


def test_each_part_of_a_program_runs_the_library_that_it_was_linked_with(tmp_path):
    expected = []
    for name in ("cats", "cars"):
        network, package = torch.nn.Conv2d(3, 2, 2), tmp_path / name
        polu_export.export(network, torch.zeros(1, 3, 2, 2), package, native=True)
        expected.append(network.bias[0].item())
        (tmp_path / f"{name}.c").write_text(
            f'#include "{name}/model.native.h"\n'
            f"float {name}(void) {{ float x[12] = {{0}}, y[2]; polu_run(x, y, 1, 1); return *y; }}"
        )
        linking = [package / "model.native.so", "-o", tmp_path / f"{name}.so"]
        subprocess.run(["cc", "-shared", "-fPIC", tmp_path / f"{name}.c", *linking], check=True)
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\nfloat cats(void), cars(void);\n"
        'int main(void) { printf("%f %f", cats(), cars()); }'
    )
    subprocess.run(["cc", "main.c", "./cats.so", "./cars.so"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["./a.out"], cwd=tmp_path)
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-5)


def test_a_failing_compiler_is_quoted(checkpoint, refused, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "cc --no-such-option")
    refused("no-such-option", checkpoint, "--native", "-o", tmp_path / "p")
