"""Faults seeded into the files of a NIN's package. Each gives the layer that it breaks."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from polu_export.compiler.fast import make_fast
from polu_export.compiler.job import Job
from polu_export.compiler.native.build import open_builder
from polu_export.graph.tools import constant, item_shape
from polu_export.package.artifacts import find
from polu_export.package.read import open_package
from polu_export.parity.golden import MAIN, load_record
from polu_export.util.files import checksum

Fault = Callable[[ir.Graph, np.random.Generator], str]


def _pick(graph: ir.Graph, op_type: str, random: np.random.Generator) -> ir.Node:
    nodes = [node for node in graph if node.op_type == op_type]
    return nodes[random.integers(len(nodes))]


def _set_input(node: ir.Node, index: int, values: np.ndarray) -> str:
    holder = ir.node("Constant", [], {"value": ir.tensor(np.ascontiguousarray(values))})
    node.prepend(holder)
    node.replace_input_with(index, holder.outputs[0])
    return node.outputs[0].name


def wrong_variant(graph: ir.Graph, random: np.random.Generator) -> str:
    node = _pick(graph, "PoLU", random)
    node.attributes["mirrored"] = ir.AttrInt64("mirrored", 1 - node.attributes["mirrored"].value)
    return node.outputs[0].name


def exponent_off_by_one_percent(graph: ir.Graph, random: np.random.Generator) -> str:
    node = _pick(graph, "PoLU", random)
    exponent = constant(node.inputs[1]).copy()
    exponent[random.integers(len(exponent))] *= 1.01
    return _set_input(node, 1, exponent)


def exponents_swapped(graph: ir.Graph, random: np.random.Generator) -> str:
    node = _pick(graph, "PoLU", random)
    exponent = constant(node.inputs[1]).copy()
    pair = random.choice(len(exponent), 2, replace=False)
    exponent[pair] = exponent[pair[::-1]]
    return _set_input(node, 1, exponent)


def exponent_on_wrong_axis(graph: ir.Graph, random: np.random.Generator) -> str:
    node = next(node for node in graph if node.op_type == "PoLU")
    return _set_input(node, 1, np.resize(constant(node.inputs[1]), item_shape(node.inputs[0])[-1]))


def relu_for_polu(graph: ir.Graph, random: np.random.Generator) -> str:
    node = _pick(graph, "PoLU", random)
    node.domain, node.op_type = "", "Relu"
    node.attributes.clear()
    node.resize_inputs(1)
    return node.outputs[0].name


def dropped_bias(graph: ir.Graph, random: np.random.Generator) -> str:
    node = _pick(graph, "Conv", random)
    node.resize_inputs(2)
    return node.outputs[0].name


def pooling_edge(graph: ir.Graph, random: np.random.Generator) -> str:
    node = _pick(graph, "AveragePool", random)
    changes = {"ceil_mode": 0, "count_include_pad": 1, "pads": [0, 0, 1, 1]}
    node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(changes)})
    return node.outputs[0].name


def _before_preprocessing(graph: ir.Graph, build: Callable[..., ir.Value]) -> str:
    first, tape = graph[0], ir.tape.Tape()
    changed = build(tape, first.inputs[0], first.inputs[1], graph[1].inputs[1])
    first.prepend(tape.nodes)
    first.replace_input_with(0, changed)
    return "preprocess"


def preprocessing_doubled(graph: ir.Graph, random: np.random.Generator) -> str:
    return _before_preprocessing(
        graph, lambda tape, x, mean, std: tape.op("Div", [tape.op("Sub", [x, mean]), std])
    )


def preprocessing_missing(graph: ir.Graph, random: np.random.Generator) -> str:
    subtract, divide = graph[0], graph[1]
    _set_input(subtract, 1, np.zeros(1, np.float32))
    return _set_input(divide, 1, np.ones(1, np.float32))


def bgr_order(graph: ir.Graph, random: np.random.Generator) -> str:
    def reverse(tape: ir.tape.Tape, x: ir.Value, *_: ir.Value) -> ir.Value:
        order = tape.op("Constant", [], {"value": ir.tensor(np.array([2, 1, 0]))})
        return tape.op("Gather", [x, order], {"axis": 1})

    return _before_preprocessing(graph, reverse)


def wrong_int8_table(graph: ir.Graph, random: np.random.Generator) -> str:
    """One channel's column is off by three codes."""
    node = _pick(graph, "GatherElements", random)
    table = constant(node.inputs[0]).copy()
    column = random.integers(table.shape[1])
    table[:, column] = np.roll(table[:, column], 3)
    _set_input(node, 0, table)
    while node.op_type != "Transpose":
        node = node.successors()[0]
    return node.outputs[0].name.removesuffix("@int8")


FLOAT_FAULTS: list[Fault] = [
    wrong_variant,
    exponent_off_by_one_percent,
    exponents_swapped,
    exponent_on_wrong_axis,
    relu_for_polu,
    dropped_bias,
    pooling_edge,
    preprocessing_doubled,
    preprocessing_missing,
    bgr_order,
]


def seed_fault(package: Path, name: str, fault: Fault, seed: int) -> str:
    """Break one file and give it a true checksum, as a faulty converter would have."""
    artifact = find(name)
    model = ir.load(package / (name if artifact.key in ("onnx", "int8") else "model.onnx"))
    layer = fault(model.graph, np.random.default_rng(seed))
    ir.passes.common.NameFixPass()(model)
    if artifact.system:
        opened = open_package(package)
        builder = open_builder(Job(model, opened.manifest.contract), artifact)
        if artifact.lossy:
            builder.calibrate([load_record(opened).goldens[artifact.key][MAIN].inputs])
        (package / name).write_bytes(builder.library())
    else:
        ir.save(make_fast(model) if artifact.key == "fast" else model, package / name)
    reseal(package, name)
    return layer


def reseal(package: Path, name: str) -> None:
    manifest = json.loads((package / "manifest.json").read_text())
    path = package / name
    manifest["files"][name] = {"sha256": checksum(path), "size": path.stat().st_size}
    (package / "manifest.json").write_text(json.dumps(manifest))
