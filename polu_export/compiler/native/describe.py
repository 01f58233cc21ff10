"""What a library says of itself: its contract, its steps, and where the gate finds each layer."""

import json
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from polu_export.compiler.native.cores.windows import Depthwise
from polu_export.compiler.native.fusion import Group
from polu_export.compiler.native.nodes import Node
from polu_export.compiler.native.program import Program, Step
from polu_export.compiler.native.views import View, strides_of
from polu_export.graph.layers import Layer
from polu_export.package.contract import Contract
from polu_export.runtime.tracing import Description, Mode, Stage, Traced
from polu_export.util.arrays import OUTPUT


def describe(
    program: Program,
    contract: Contract,
    layers: Sequence[Layer],
    views: Mapping[str, View],
    lossy: bool,
) -> bytes:
    """`views` are of the ONNX values, by name."""
    shown: dict[Node, tuple[Group, Mode]] = {}
    for group in dict.fromkeys(step.group for step in program.steps[:-1]):
        for node, mode in _visible(group, lossy):
            # Where floats are kept beside codes, other layers read the floats.
            if node not in shown or group.result.dtype == "float32":
                shown[node] = group, mode
    names = {view.node: name for name, view in reversed([*views.items()])}
    traced: dict[str, Traced] = {}
    held: dict[Node, str] = {}
    listed, probed = [], {}
    for layer in layers:
        view = views.get(layer.name) if layer.name != OUTPUT else None
        if view and view.node in shown and (at := _traced(program, view, *shown[view.node])):
            traced[layer.name], held[view.node] = at, layer.name
            if at.dtype == "uint8":
                layer = replace(layer, codes=layer.name, scale=at.scale, offset=(at.zero,))
            if view.node.power and not lossy and (fed := held.keys() & _fed_from(view.node)):
                probed[layer.name] = held[min(fed, key=_fed_from(view.node).index)]
        listed.append(replace(layer, lossy=lossy))
    stages = [_stage(step, names) for step in program.steps]
    size, classifies = program.workspace.size, contract.takes_pictures
    description = Description(contract, listed, traced, probed, stages, size, classifies)
    return json.dumps(msgspec.to_builtins(description)).encode()


def _traced(program: Program, view: View, group: Group, mode: Mode) -> Traced | None:
    """None if no strides give the view, or if its codes' scales do not run along its axis 1."""
    node, places = group.result, view.places
    axes = tuple(strides_of(places))
    if not axes or (len(node.scale) > 1 and view.along(1) is not view):
        return None
    bands = tuple(
        (index, step.buffers[-1][1], step.kernel.output.shape[1])
        for index, step in enumerate(program.steps)
        if step.group is group
    )
    (step, offset, _), strides = bands[0], program.workspace.tensors[node].layout.strides
    stored = offset, node.shape, strides, node.dtype, tuple(node.scale.tolist()), node.zero
    return Traced(
        step, mode, places.ndim, *stored, (places.shape, int(places.flat[0]), axes), bands
    )


def _visible(group: Group, lossy: bool) -> list[tuple[Node, Mode]]:
    """The values that the group's kernel can leave in its result."""
    result, members = group.result, group.members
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


def _stage(step: Step, names: Mapping[Node, str]) -> Stage:
    members, core = step.group.members, step.kernel.core
    name = next((names[node] for node in members if node in names), "")
    work = sum(n.work for n in members) * step.kernel.output.shape[1] // step.group.result.shape[1]
    return Stage(name, type(core).__name__, core.precision.input, work)
