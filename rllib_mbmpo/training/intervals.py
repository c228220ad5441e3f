"""Confidence intervals for the figures that a user decides by."""

import numpy as np

# Student's t at 97.5%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 6: 2.45, 10: 2.23, 15: 2.13, 30: 2.04, 120: 1.98}


def mean_interval(values: np.ndarray) -> list[float]:
    """Returns the mean of independent `values` and its 95% interval, which one value leaves open."""
    mean, count = float(values.mean()), len(values)
    if count < 2:
        return [mean, -np.inf, np.inf]
    half = float(
        np.interp(count - 1, list(_T), list(_T.values())) * values.std(ddof=1) / count**0.5
    )
    return [mean, mean - half, mean + half]
