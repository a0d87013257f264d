"""What the commands print for a trace."""

from collections import Counter
from typing import IO

from gradtap._analysis import gradients
from gradtap._analysis.explain import PassIndex
from gradtap._analysis.folding import fold
from gradtap._output.explanation import write_explanation
from gradtap._output.terminal import Lines
from gradtap._records import TraceRecord
from gradtap._trace import Trace

_SHORT, _READABLE = 16, 45  # steps in an explanation


def _worth_explaining(record: TraceRecord, backward: int) -> list[int | None]:
    """The whole of a short backward; else the taps; else the block that most of the model is made of."""
    index = PassIndex(record, record.passes[backward])
    reached = [call for call in sorted(index.backward.gradients) if gradients.reached(index.backward, call)]
    if len(index.backward.steps) < 500 and len(fold(index.path(None).items)) <= _SHORT:
        return [None]
    taps = [call for call in reached if record.calls[call].kind == "tap"]
    sizes: Counter[int | None] = Counter(record.ops[step.op].call for step in index.backward.steps)
    for call in reversed(range(len(record.calls))):
        sizes[record.calls[call].parent] += sizes[call]
    weight: Counter[str] = Counter()
    first: dict[str, int] = {}
    for call in reached:
        if sizes[call] > 1 or len(reached) == 1:
            weight[record.calls[call].type] += sizes[call]
            first.setdefault(record.calls[call].type, call)
    counts = Counter(record.calls[call].type for call in reached)
    kinds = sorted(weight, key=lambda kind: (counts[kind] == 1 or kind == "Sequential", -weight[kind]))
    for call in [*taps[:1], *(first[kind] for kind in kinds[:8])]:
        if len(fold(index.path(call).items)) <= _READABLE:
            return [call]
    return [None]


def print_step(traced: Trace, heading: str, footer: str, file: IO[str]) -> None:
    """The table, one explanation, and last, where they are seen first, the findings."""
    lines = Lines()
    lines.add((heading, "bold"))
    traced._write_tables(lines, brief=True)
    record = traced._record
    if record.passes:
        last = max(range(len(record.passes)), key=lambda index: len(record.passes[index].steps))
        for call in _worth_explaining(record, last):
            write_explanation(lines, record, call, [last])
    traced._write_findings(lines)
    if footer:
        lines.blank()
        lines.wrap((footer, "dim"))
    lines.write(file)
