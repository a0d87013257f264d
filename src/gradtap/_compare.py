"""`compare` and its result."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from gradtap._analysis.compare import Difference, compare_traces
from gradtap._errors import GradtapError
from gradtap._output.display import Displayed
from gradtap._run import Run
from gradtap._trace import Trace

if TYPE_CHECKING:
    from gradtap._output.terminal import Lines


def compare(a: Trace | Run, b: Trace | Run) -> "Comparison":
    """Find where the gradients of two traces, or of two runs, first differ by more than rounding.

        result = gradtap.compare(before, after)
        result.first  # "layer1.0", or None if they agree
        print(result)  # a table of all calls

    Give both sides the same weights, batch and seed. Calls are paired by address, and steps by number. The tolerance
    follows the coarsest dtype on either side.

    Args:
        a: A `Trace` or a `Run`. Open a saved one with `gradtap.load`.
        b: Another of the same type.

    Returns:
        A `Comparison`.
    """
    if isinstance(a, Run) and isinstance(b, Run):
        from gradtap._analysis.compare_runs import compare_runs

        if a._view.steps.keys().isdisjoint(b._view.steps):
            raise GradtapError("The runs have no step in common, so nothing can be compared.")
        return Comparison(compare_runs(a._view, b._view), (a, b))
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
    return Comparison(difference, (a, b))


class Comparison(Displayed):
    """What `compare` found. Print it for a table of all calls.

        result = gradtap.compare(gradtap.load("runs/a"), gradtap.load("runs/b"))
        print(result.step, result.first)

    Attributes:
        first: None if the two sides agree. For traces, the address of the first call whose own forward differs, or if
            the forwards agree, of the first in backward order whose own backward does. For runs, the first layer that
            differs. It is "" if that is the root, or if no call can be named: printing the comparison says which.
        step: For runs, the first step that differs. None if they agree, and for traces.
    """

    __module__ = "gradtap"

    def __init__(self, difference: Difference, sides: tuple[Trace, Trace] | tuple[Run, Run]) -> None:
        self._difference = difference
        self._sides = sides
        self.first = difference.first
        self.step = difference.step

    def _page(self, files: Sequence[PurePath] = ()) -> dict[str, Any]:
        """`files` are those of two saved traces. A run knows its folder."""
        from gradtap._output.page import document

        if runs := [(side._view, side._records()) for side in self._sides if isinstance(side, Run)]:
            return document.of_runs(runs, self._difference)
        traces = [side._for_page() for side in self._sides if isinstance(side, Trace)]
        return document.of_traces(traces, self._difference, files)

    def _lines(self) -> "Lines":
        from gradtap._output.comparison import write_comparison
        from gradtap._output.terminal import Lines

        lines = Lines()
        write_comparison(lines, self._difference)
        return lines
