"""`compare` and its result."""

from typing import TYPE_CHECKING, Any

from gradtap._analysis.compare import Difference, compare_traces
from gradtap._errors import GradtapError
from gradtap._trace import Trace

if TYPE_CHECKING:
    from gradtap._output.terminal import Lines


def compare(a: Trace, b: Trace) -> "Comparison":
    """Find where the gradients of two traces, or of two runs, first part.

        gradtap.compare(before, after).first

    Tolerances follow the coarsest dtype on either side. Calls are paired by address.
    """
    if not (isinstance(a, Trace) and isinstance(b, Trace)):
        raise GradtapError(
            f"compare takes two traces or two runs, not a {type(a).__name__} and a {type(b).__name__}. "
            "Open a saved one with gradtap.load."
        )
    for which, side in (("first", a), ("second", b)):
        if not side.passes:
            raise GradtapError(f"The {which} trace has no backward pass, so it has no gradients to compare.")
    difference = compare_traces(a._complete_record(), b._complete_record())
    if not difference.pairs:
        raise GradtapError(
            "The traces have no call in common, so nothing can be compared. Calls are paired by address: give both "
            "models the same names, as with trace(model) or trace({'net': model})."
        )
    return Comparison(difference, a, b)


class Comparison:
    """`first` is the address of the first call, in backward order, whose own backward differs; or None."""

    def __init__(self, difference: Difference, a: Any, b: Any) -> None:
        self._difference = difference
        self._sides = (a, b)
        self.first = difference.first

    def _lines(self) -> "Lines":
        from gradtap._output.comparison import write_comparison
        from gradtap._output.terminal import Lines

        lines = Lines()
        write_comparison(lines, self._difference)
        return lines

    def __repr__(self) -> str:
        return str(self._lines())
