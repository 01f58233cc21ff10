"""Moving a network to a device."""

import torch
from torch import Tensor, fx, nn


def move(network: nn.Module, device: torch.device | str) -> nn.Module:
    """Unlike `network.to()`, this also moves an exported program, whose graph names its device."""
    target = torch.device(device)
    for module in network.modules():
        constants = {name: v for name, v in vars(module).items() if isinstance(v, Tensor)}
        vars(module).update({name: value.to(target) for name, value in constants.items()})
        if isinstance(module, fx.GraphModule):
            _retarget(module, target)
    return network.to(target)


def _retarget(module: fx.GraphModule, device: torch.device) -> None:
    for node in list(module.graph.nodes):
        # These insist on the device and the precision that the program was exported with.
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        else:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda v: device if isinstance(v, torch.device) else v
            )
    module.recompile()
