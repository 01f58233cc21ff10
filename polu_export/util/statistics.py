"""What a few counts allow one to say."""

import math

import numpy as np

Interval = tuple[float, float]
_Z = 1.96


def share_interval(hits: float, count: int) -> Interval:
    """Wilson's 95% interval, in percent."""
    share, pull = hits / count, _Z**2 / count
    centre, radius = share + pull / 2, _Z * math.sqrt((share * (1 - share) + pull / 4) / count)
    return max(0, 100 * (centre - radius) / (1 + pull)), min(
        100, 100 * (centre + radius) / (1 + pull)
    )


def difference_interval(gained: int, lost: int, count: int) -> Interval:
    """Agresti and Min's 95% interval for a paired difference, in points."""
    gained_, lost_, total = gained + 0.5, lost + 0.5, count + 2
    centre = (gained_ - lost_) / total
    radius = _Z * math.sqrt(gained_ + lost_ - total * centre**2) / total
    return max(-100, 100 * (centre - radius)), min(100, 100 * (centre + radius))


def chance_of(least: int, count: int, rate: float = 0.5) -> float:
    """That `count` trials, each with this `rate`, succeed at least `least` times."""
    if least <= 0 or rate >= 1:
        return 1.0
    if rate <= 0:
        return 0.0
    k = np.arange(1, count + 1)
    ways = np.cumsum(np.log((count + 1 - k) / k))
    return float(
        np.exp(ways + k * math.log(rate) + (count - k) * math.log1p(-rate))[least - 1 :].sum()
    )
