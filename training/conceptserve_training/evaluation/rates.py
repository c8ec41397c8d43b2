"""The confidence interval of a rate. Needs no SciPy."""

import math


def wilson(rate: float, size: float, quantile: float) -> tuple[float, float]:
    """Wilson's limits for `size` independent examples. They also suit 0% and 100%."""
    square = quantile**2 / size
    middle = (rate + square / 2) / (1 + square)
    margin = math.sqrt(square * rate * (1 - rate) + square**2 / 4) / (1 + square)
    return max(middle - margin, 0), min(middle + margin, 1)
