"""Libraries for other machines, and for other C libraries."""

import platform
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import PoLU, Predictor
from polu_export.compiler.native.emulation import emulator_settings, find_emulator
from polu_export.compiler.native.toolchain import Toolchain, Zig
from polu_export.package.targets import TARGETS
from polu_export.runtime.backends.native import Library
from tests.helpers import CLASSES, UNIT, canonical, native_builder, needs, normal

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
PICTURE = np.random.default_rng(0).integers(0, 256, (29, 41, 3), np.uint8)
# It exits with 0 if two threads give each probability as expected.
PROGRAM = """
#include "model.native.h"
static const unsigned char rgb[] = {%s};
static const float expected[] = {%s};
int main(void) {
    float found[POLU_CLASS_COUNT];
    if (polu_classify(rgb, 41, 29, 3 * 41, found, 2)) return 1;
    for (int i = 0; i < POLU_CLASS_COUNT; i++)
        if (!(__builtin_fabsf(found[i] - expected[i]) < 1e-5)) return 2;
    return polu_instructions()[%d] == '%s' ? 0 : 3;
}
#ifdef _WIN32
void _exit(int);
int _fltused;
void __main(void) {}
void mainCRTStartup(void) { _exit(main()); }
#endif
"""


def export_for(target, folder, **flags):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), PoLU(32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)
    flags |= UNIT | {"native": True, "target": target, "interpolation": "lanczos"}
    network, x = randomize(nn.Sequential(*layers)), torch.zeros(1, 3, 24, 24)
    return polu_export.export(network, x, folder, classes=CLASSES, **flags)


def write_program(folder, instructions):
    predictor = Predictor(folder)
    expected = predictor.contract.probabilities(predictor.embed(PICTURE)[None])
    numbers = (", ".join(map(str, array.ravel())) for array in (PICTURE, expected))
    (folder / "main.c").write_text(PROGRAM % (*numbers, len(instructions) - 1, instructions[-1]))


@pytest.mark.parametrize(
    ("target", "emulator", "linked", "variant"),
    [("aarch64", "qemu-aarch64", ".so", "neon"), ("windows", "wine", ".lib", "avx2")],
)
def test_it_is_gated_and_classifies(target, emulator, linked, variant, refused, tmp_path):
    needs(emulator)
    manifest, row = export_for(target, folder := tmp_path / "p"), TARGETS[target]
    assert manifest.parity.file(f"model.native{row.system.suffix}").logits[-1].inputs == "emulated"
    refused(f"for {row.describe()}, not", "check", folder, "--native")
    report = polu_export.check(folder)
    assert (report.passed, len(report.skipped)) == (True, 1)

    write_program(folder, variant)
    Zig(row, folder)("-O2", "-s", "main.c", f"model.native{linked}", *row.system.program, "-oa.exe")
    settings = emulator_settings(row, tmp_path) | {"POLU_NATIVE_CPU": variant}
    assert subprocess.call([*find_emulator(row), "./a.exe"], cwd=folder, env=settings) == 0


def test_it_loads_on_musl(tmp_path):
    musl = needs("musl-gcc")
    export_for(None, folder := tmp_path / "p")
    write_program(folder, "avx")
    linking = "./model.native.so", "-Wl,--allow-shlib-undefined"
    subprocess.run([musl, "main.c", *linking], cwd=folder, check=True)
    assert subprocess.call(["./a.out"], cwd=folder) == 0


def in_bytes(target):
    """Bytes with a border, and bytes whose step each token sets."""
    body = """c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w) t = Transpose<perm=[0,2,3,1]>(c)
              m = MatMul(t, v) y = Relu(m)"""
    model = canonical(body, (20, 6, 6), w=normal(64, 20, 3, 3), v=normal(64, 80, seed=1)).model
    x = normal(3, 20, 6, 6, seed=2)
    return native_builder(model, [x], "native-int", target), x


def test_arm_multiplies_bytes_with_and_without_its_dot_product(monkeypatch):
    needs("qemu-aarch64")
    builder, x = in_bytes("aarch64")
    assert len(builder.read()[1].in_8_bits) == 2
    built = builder.finish(builder.library())
    words = np.frombuffer(built.content[: len(built.content) // 4 * 4], np.uint32)
    assert (
        np.isin(words & 0xFFE0FC00, 0x4E809400).sum() + (words & 0xFFC0F400 == 0x4F80E000).sum()
        > 30
    )  # sdot
    expected = Library(built.stand_in, 1)(x)
    for cpu in ("max", "cortex-a53"):  # The second would stop at a dot product.
        monkeypatch.setenv("QEMU_CPU", cpu)
        plain, with_dot = built.emulated(x)
        assert (plain == with_dot).all()
        np.testing.assert_allclose(plain, expected, atol=1e-3 * np.abs(expected).max())


def test_a_library_for_macos_links():
    builder, _ = in_bytes(None)
    content, in_integers = builder.link((), Toolchain(TARGETS["macos"]))
    assert in_integers
    assert content.startswith(b"\xcf\xfa\xed\xfe\x0c\0\0\x01")  # Mach-O, for 64-bit ARM
    assert b"_polu_classify" in content
