"""Gives bootstrap intervals for a ratio of two sums, such as a speed-up or an acceptance length."""

import numpy as np

RESAMPLES = 4000
MIN_SAMPLES = 5  # A bootstrap over fewer would give far too narrow an interval.


def resampled_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray | None:
    """Returns the ratio of the sums in each resample, or None for too few samples. Equal counts get equal resamples."""
    num_samples = len(numerators)
    if num_samples < MIN_SAMPLES:
        return None
    resampled = np.random.default_rng(0).integers(num_samples, size=(RESAMPLES, num_samples))
    return numerators[resampled].sum(axis=1) / denominators[resampled].sum(axis=1)


def middle_95_percent(values: np.ndarray | None) -> list[float] | None:
    return None if values is None else np.quantile(values, [0.025, 0.975]).tolist()
