"""Opening the negative branches of a network that was just converted to PoLU.

`convert` leaves them so small that no run is long enough to bring them in. So a run starts with
them as large as it can make up for, and training then moves each layer's either way.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from polu_export.models.modes import set_mode
from polu_export.training.finetune.head import Pooled, last_layer
from polu_ops.module import PoLU

# How far the features may move, as a share of their spread over the pictures. The least costs
# nothing measurable, and a run must be able to make up for more.
_LEAST_DRIFT, _MOST_DRIFT = 0.1, 0.8
_FIRST_SHARE, _LARGEST_SHARE = 0.01, 0.07
_ROUNDS = 3


def bearable_drift(learning_rate: float, steps: int) -> float:
    """It grows with how far the run can move the weights."""
    return min(max(_LEAST_DRIFT, learning_rate * steps / 4), _MOST_DRIFT)


@torch.no_grad()
def open_branches(network: nn.Module, layers: Sequence[PoLU], x: Tensor, drift: float) -> None:
    """Give all `layers` one negative share on the pictures `x`: the largest within `drift`."""
    shares: dict[PoLU, float] = {}  # what each would have with a scale of 1

    def measure(layer: PoLU, inputs: tuple[Tensor, ...]) -> None:
        below, above = (-inputs[0]).relu().pow(layer.exponent.mean()), inputs[0].relu()
        if 0 < (share := float(below.norm() / above.norm())) < math.inf:
            shares[layer] = max(share, shares.get(layer, 0))  # A layer may be used twice.

    def features() -> Tensor:
        return Pooled().forward(last_layer(network, x).features)

    def open_to(wanted: float) -> None:
        for layer, share in shares.items():
            assert layer.log_scale is not None
            layer.log_scale.copy_(math.log(wanted / share) / (layer.exponent.mean() - 1))

    set_mode(network, training=False)
    hooks = [layer.register_forward_pre_hook(measure) for layer in layers]
    before = features()
    for hook in hooks:
        hook.remove()
    allowed, wanted = drift * float((before - before.mean(0)).norm()), _FIRST_SHARE
    if not allowed > 0:  # The pictures are all alike.
        return
    open_to(wanted)
    for _ in range(_ROUNDS):  # The drift grows about in proportion to the share.
        moved = max(float((features() - before).norm()), 1e-30)
        open_to(wanted := min(_LARGEST_SHARE, wanted * allowed / moved))
