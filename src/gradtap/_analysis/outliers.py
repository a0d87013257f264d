"""When a gradient's norm is a spike, and when a scaler's skipped steps are no longer routine."""

SPIKE = 10  # times the usual norm, unless the user says otherwise
SUSPECT_SKIPS = 3  # in a row. A watch looks into them then, and again at twice as many each time.
_LEAST_HISTORY = 5


def is_spike(norm: float, recent: list[float], peak: float, factor: float) -> bool:
    """`factor` times the median of the recent norms, which are sorted, and half as many times their upper tenth."""
    if len(recent) < _LEAST_HISTORY:
        return False
    median, upper_tenth = recent[len(recent) // 2], recent[-1 - len(recent) // 10]
    if norm <= factor * max(median, upper_tenth / 2):
        return False
    # A converged classifier's norms scatter widely, and one hard batch is no spike unless it is far above all before.
    lower_quarter, upper_quarter = recent[len(recent) // 4], recent[-1 - len(recent) // 4]
    is_steady = upper_quarter < 2 * lower_quarter
    return is_steady or norm > 0.3 * factor * peak
