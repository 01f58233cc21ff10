"""Data flows one way, and serving never loads torch."""

import ast
import subprocess
import sys

import pytest

import polu_export
from tests.helpers import ROOT

# Each part of `polu_export` may import only from the parts before it.
ORDER = """errors util data formats graph package models runtime compiler parity frontend training
api testing __init__"""
RANK = {part: rank for rank, part in enumerate(ORDER.split())}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_the_operator_stands_alone():
    for path in (ROOT / "ops").rglob("*.py"):
        assert not {name[0] for name in imports(path)} & {"polu_export", "polu_cli"}, path


def test_no_step_calls_back():
    for path in (ROOT / "polu_export").rglob("*.py"):
        part = path.relative_to(ROOT / "polu_export").parts[0].removesuffix(".py")
        for name in imports(path):
            assert name[0] != "polu_cli", path
            if name[0] == "polu_export" and name[1] != part:
                assert RANK[name[1]] < RANK[part], f"{path} imports {'.'.join(name)}"


def test_graph_steps_know_nothing_of_torch_or_nin():
    for part in ("util", "data", "graph", "package", "compiler", "parity"):
        for path in (ROOT / "polu_export" / part).rglob("*.py"):
            for name in imports(path):
                assert name[0] != "torch" and name[:2] != ["polu_export", "models"], path


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        ("--help", "numpy torch"),
        ("predict {package} {data}/test/red/0.png", "torch onnx pyarrow rich"),
        ("check {package} --file onnx --file fast --file int8", "torch onnxscript pyarrow"),
        ("bench {package} --file int8 --seconds 0", "torch onnx"),
        ("inspect {package}", "torch onnxscript"),
    ],
)
def test_commands_load_only_what_they_need(package, data, arguments, absent):
    block = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    code = f"{block}; from polu_cli.main import main; main()"
    arguments = [word.format(package=package, data=data) for word in arguments.split()]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(("setting", "expected"), [(None, "1"), ("0", "0")])
@pytest.mark.parametrize("module", ["polu_export", "polu_cli.main", "benchmarks"])
def test_telemetry_is_off_before_onnxruntime_starts(module, setting, expected, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if setting:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    block = "import os, sys; sys.modules['onnxruntime'] = None"
    code = f"{block}; import {module}; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.strip() == expected


def test_dir_lists_the_public_names():
    assert {"PoLU", "Predictor", "export"} <= set(dir(polu_export))
