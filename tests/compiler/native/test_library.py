"""The library as a C programmer and as a server meet it."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch

import polu_export
from benchmarks.faults import FLOAT_FAULTS, reseal, seed_fault, wrong_variant
from polu_export import PoluError, Predictor
from polu_export.compiler.native.toolchain import Zig
from polu_export.package.targets import host_target
from polu_export.runtime.backends.native import Library
from tests.helpers import CLASSES, ROOT, UNIT, needs, turned_jpeg

FILES = ("model.native.so", "model.native-int.so")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
needs_libjpeg = pytest.mark.skipif(
    not (Path("/usr/include/jpeglib.h").exists() or os.environ.get("POLU_EXPORT_ALL_TESTS")),
    reason="needs libjpeg-turbo's headers",
)


@pytest.fixture
def inputs(native_package):
    return np.load(native_package / "golden.npz")["input"]


def build_sample(package, name, folder):
    """With the command in its first comment."""
    sample = Path(shutil.copy(ROOT / "samples" / "classify.c", folder))
    (folder / "model_export").symlink_to(package)
    command = re.search(r"cc classify.*", sample.read_text())[0].replace(FILES[0], name)
    subprocess.run(f"{command} -Wall -Werror", shell=True, cwd=folder, check=True)
    return [folder / "classify", turned_jpeg(folder / "photo.jpg", 6)]


def assert_answers(package, name, command):
    best = Predictor(package, name).predict(command[-1])[0]
    index, label, probability = subprocess.check_output(command, text=True, cwd="/").split()
    assert (int(index), label) == (best.index, best.label)
    assert float(probability) == pytest.approx(best.probability, abs=1e-4 + 0.01 * ("int" in name))


@needs_libjpeg
def test_the_c_sample_turns_photos_upright_from_any_folder(native_package, tmp_path):
    program, photo = build_sample(native_package, FILES[0], tmp_path)
    for orientation in range(1, 9):
        assert_answers(native_package, FILES[0], [program, turned_jpeg(photo, orientation)])
    photo.write_bytes(photo.read_bytes()[:-200])
    done = subprocess.run([program, photo], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")


@pytest.mark.parametrize("name", FILES)
def test_it_needs_only_libc_and_offers_only_its_own_names(native_package, name):
    listing = subprocess.check_output(["readelf", "-d", native_package / name], text=True)
    assert set(re.findall(r"NEEDED.*\[(\w+)", listing)) <= {"libc", "libm", "libpthread"}
    assert "SONAME" not in listing
    versions = re.findall(rb"GLIBC_2\.(\d+)", (native_package / name).read_bytes())
    assert max(map(int, versions)) <= 28
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", native_package / name])
    assert all(line.split()[-1].lower().startswith(b"polu_") for line in symbols.splitlines())
    assert os.fsencode(native_package.parent.parent) not in (native_package / name).read_bytes()


@on_x86
@needs_libjpeg
@pytest.mark.parametrize("name", FILES)
def test_older_cpus_and_other_makers(native_package, name, tmp_path):
    qemu, command = needs("qemu-x86_64"), build_sample(native_package, name, tmp_path)
    for cpu in ("Haswell", "Dhyana"):
        assert_answers(native_package, name, [qemu, "-cpu", cpu, *command])
    done = subprocess.run([qemu, "-cpu", "Nehalem", *command], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "too old" in done.stderr


def test_it_loads_in_a_python_without_memfd_create(native_package, inputs, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    own, fast = (Predictor(native_package, key).logits(inputs) for key in ("native", "fast"))
    np.testing.assert_allclose(own, fast, atol=1e-3)


def test_where_a_library_must_be_a_file_its_copy_is_removed(
    native_package, inputs, monkeypatch, tmp_path
):
    content = (native_package / FILES[0]).read_bytes()
    expected = Library(content, 1)(inputs)
    monkeypatch.setattr(
        "polu_export.runtime.backends.native.sys", SimpleNamespace(platform="darwin")
    )
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    library = Library(bytes(bytearray(content)), 2)
    assert (library(inputs) == expected).all()
    assert [path.read_bytes() for path in tmp_path.glob("*/*")] == [content]
    library.close()
    assert not list(tmp_path.iterdir())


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
    monkeypatch.setenv("PATH", "")
    for target, missing in {"windows": "Wine", "aarch64": "qemu", "macos": "nothing here"}.items():
        refused(missing, checkpoint, "--native", "--target", target, "-o", tmp_path / "p")
    for name in [name for name in sys.modules if name.startswith("polu_export.compiler.native")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "halide", None)
    refused("polu-export[native]", checkpoint, "--native", "-o", tmp_path / "p")
    assert not list(tmp_path.iterdir())


def test_a_program_uses_two_packages_that_no_system_compiler_made(tmp_path, monkeypatch):
    expected = []
    for name, outputs in (("cats", 2), ("cars", 3)):
        network, package = torch.nn.Conv2d(3, outputs, 2), tmp_path / name
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            flags = UNIT | {"native": True, "regression": True}
            polu_export.export(network, torch.zeros(1, 3, 2, 2), package, **flags)
        expected.append(network.bias[0].item())
        (tmp_path / f"{name}.c").write_text(
            f'#include "{name}/model.native.h"\n'
            f"float {name}(void) {{ float x[12] = {{0}}, y[3]; polu_run(x, y, 1, 1); return *y; }}"
        )
        linking = [package / "model.native.so", "-o", tmp_path / f"{name}.so"]
        subprocess.run(["cc", "-shared", "-fPIC", tmp_path / f"{name}.c", *linking], check=True)

    def printed(source, *libraries):
        (tmp_path / "main.c").write_text(f"#include <stdio.h>\n{source}")
        subprocess.run(["cc", "-Wall", "-Werror", "main.c", *libraries], cwd=tmp_path, check=True)
        return list(map(float, subprocess.check_output(["./a.out"], cwd=tmp_path).split()))

    in_parts = 'float cats(void), cars(void); int main(void) { printf("%f %f", cats(), cars()); }'
    assert printed(in_parts, "./cats.so", "./cars.so") == pytest.approx(expected, abs=1e-5)
    in_one_file = """
        #define POLU_NAME cats
        #include "cats/model.native.h"
        #define POLU_NAME cars
        #include "cars/model.native.h"
        void show(const struct polu_model *model) {
            unsigned char black[3] = {0};
            float y[3];
            if (!model->classify(black, 1, 1, 3, y, 1)) printf("%f %zu ", *y, model->class_count);
        }
        int main(void) { show(cats()), show(cars()); }"""
    found = printed(in_one_file, "./cats/model.native.so", "./cars/model.native.so")
    assert found == pytest.approx([expected[0], 2, expected[1], 3], abs=1e-5)
    with pytest.raises(subprocess.CalledProcessError):  # The second would get the first's sizes.
        printed('#include "cats/model.native.h"\n#include "cars/model.native.h"\nint main() {}')


def test_a_failing_compiler_is_quoted(tmp_path):
    with pytest.raises(PoluError, match="no-such-option"):
        Zig(host_target(), tmp_path)("--no-such-option", "x.c")
