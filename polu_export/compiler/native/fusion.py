"""Which nodes one kernel computes: a core at most, and the element-wise nodes that follow it."""

from dataclasses import dataclass, field

from polu_export.compiler.native import nodes
from polu_export.compiler.native.nodes import Node, in_order

_LONGEST_TAIL = 32


@dataclass(eq=False)
class Group:
    result: Node  # the only value that reaches memory
    tail: list[Node] = field(default_factory=list)  # in order
    core: Node | None = None

    @property
    def members(self) -> list[Node]:
        return [self.core, *self.tail] if self.core else self.tail

    @property
    def reads(self) -> set[Node]:
        return {x for node in self.members for x in node.inputs}.difference(self.members)

    def takes(self, node: Node) -> bool:
        if node.shape != self.result.shape or self.result.kind == nodes.OUTPUT:
            return False
        if node.core:
            return node.core.takes_tail and not (self.core or self.result.narrow)
        # The gate looks at both sides of a PoLU, and a kernel can show it one.
        second_power = node.power and any(member.power for member in self.tail)
        return not second_power and len(self.tail) < _LONGEST_TAIL

    def add(self, node: Node) -> None:
        if node.kind == nodes.CORE:
            self.core = node
        else:
            self.tail.insert(0, node)


def fuse(output: Node) -> list[Group]:
    """In an order in which they can run."""
    ordered, groups = in_order(output), []
    readers: dict[Node, set[Group | None]] = {}  # None for a core, which reads from memory
    for node in reversed(ordered):
        if node.kind in (nodes.INPUT, nodes.CONSTANT, nodes.PACKED):
            continue
        group, *others = readers.get(node) or [None]
        if others or group is None or not group.takes(node):
            groups.append(group := Group(node))
        group.add(node)
        for operand in node.inputs:
            readers.setdefault(operand, set()).add(None if node.kind == nodes.CORE else group)
    return groups[::-1]
