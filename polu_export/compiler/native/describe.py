"""What a library says of itself: its contract, its steps, and where the gate finds each layer."""

import json
from collections.abc import Sequence

import msgspec

from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.program import Program, Step
from polu_export.compiler.native.specs import Depthwise
from polu_export.graph.layers import Layer
from polu_export.package.contract import Contract
from polu_export.runtime.backends.native import Description, Mode, Stage, Traced
from polu_export.util.arrays import OUTPUT


def describe(
    program: Program,
    contract: Contract,
    layers: Sequence[Layer],
    ranks: dict[str, int],
    lossy: bool,
) -> bytes:
    """`ranks` gives the number of axes of each ONNX value."""
    names = {layer.name for layer in layers} - {OUTPUT}
    traced: dict[str, Traced] = {}
    probed: dict[str, str] = {}
    coded: dict[str, Node] = {}
    for index, step in enumerate(program.steps[:-1]):
        result = step.group.result
        placed = program.workspace.tensors[result]
        shape, strides, dtype = placed.layout.shape, placed.layout.strides, placed.layout.dtype
        for node, mode in _visible(step, lossy):
            # Where floats are kept beside codes, other layers read the floats.
            if (name := str(node.name)) not in names or (name in traced and dtype != "float32"):
                continue
            place = (
                placed.offset,
                shape,
                strides,
                dtype,
                tuple(result.scale.tolist()),
                result.zero,
            )
            traced[name] = Traced(index, mode, ranks[name], *place)
            coded |= {name: result} if dtype == "uint8" else {}
            if (
                node.power
                and not lossy
                and (fed := [x for x in _fed_from(node) if x.name in traced])
            ):
                probed[name] = str(fed[0].name)

    def as_held(layer: Layer) -> Layer:
        if node := coded.get(layer.name):
            codes = {
                "codes": layer.name,
                "scale": tuple(node.scale.tolist()),
                "offset": (node.zero,),
            }
            layer = msgspec.structs.replace(layer, **codes)
        return msgspec.structs.replace(layer, lossy=lossy)

    stages = [_stage(step) for step in program.steps]
    listed = [as_held(layer) for layer in layers]
    description = Description(contract, listed, traced, probed, stages, program.workspace.size)
    return json.dumps(msgspec.to_builtins(description)).encode()


def _visible(step: Step, lossy: bool) -> list[tuple[Node, Mode]]:
    """The values that the step can leave in its result."""
    result, members = step.group.result, step.group.members
    copied = result.kind in ("Identity", "Quantize") and result.inputs[0] in members
    found: list[tuple[Node, Mode]] = [(result.inputs[0] if copied else result, "run")]
    for node in members:
        if node.power and not lossy:
            if node is not found[0][0]:
                found.append((node, "after"))
            if node.inputs[0] in members:
                found.insert(0, (node.inputs[0], "before"))
    return found


def _fed_from(polu: Node) -> list[Node]:
    """Its input, and then a max pool's, since a constant comes through one unchanged."""
    x = polu.inputs[0]
    return [x, x.inputs[0]] if isinstance(x.core, Depthwise) and x.core.combine == "max" else [x]


def _stage(step: Step) -> Stage:
    members, core = step.group.members, step.kernel.core
    name = next((node.name for node in members if node.name), "")
    work = sum(node.work for node in members)
    dtype = step.kernel.inputs[0].dtype if work else "float32"
    return Stage(name, type(core).__name__ if core else "Map", dtype, work)
