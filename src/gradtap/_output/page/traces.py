"""A trace's records as the page needs them."""

from gradtap._analysis import gradients
from gradtap._analysis.compare import Difference
from gradtap._output.page.data import Data, Numbering, SideData, short, site_data
from gradtap._output.page.memory import memory_data
from gradtap._output.page.moves import Moves
from gradtap._output.page.split import split_data
from gradtap._output.page.trace_evidence import Locator, Spot
from gradtap._records import CallRecord, FindingRecord, Gradient, PassRecord, Site, Stats, TraceRecord
from gradtap._words import count, plain

# For a whole page, so that it stays small and quick.
_MOST_CALL_ROWS = 16_000
_MOST_MOVES = 24_000
_MOST_PASSES = 16
_MOST_PARAMETERS = 16_000
_MOST_HOLDERS = 8_000  # modules in the icicles of memory
_AROUND_EVIDENCE = 150  # ops on either side that are kept of a pass with too many
_MOST_LOCATED = 200  # findings
OUTSIDE = -1  # in place of a call: the code outside all those that are shown


def trace_data(
    record: TraceRecord, findings: list[FindingRecord], difference: Difference | None, share: float
) -> SideData:
    """`share` is the part of the page's limits that this trace may use."""
    locator = Locator(record)
    evidence = [locator.evidence(finding) for finding in findings[:_MOST_LOCATED]]
    evidence += [None] * (len(findings) - len(evidence))
    trace = _Trace(record, [each for each in evidence if each], difference, share)
    failure = "The backward raised" if any(backward.error for backward in record.passes) else ""
    return SideData(trace.data(), [each and trace.selection(each) for each in evidence], failure)


def _statistics(stats: Stats) -> list[float | None]:
    return [stats.numel, *map(short, (stats.mean, stats.var, stats.norm, stats.absmax)), stats.zeros, stats.nonfinite]


def _numbers(gradient: Gradient) -> list[float | None] | str:
    """Its statistics, or why it has none."""
    if gradient.stats is None:
        return plain(gradient.unknown)
    return _statistics(gradient.stats)


def _kind(call: CallRecord) -> str:
    if call.kind == "tap":
        return "tap"
    if call.passthrough:
        return "passthrough"
    if call.no_grad:
        return "no_grad"
    return ""


class _Trace:
    """What is thinned out is never the evidence for a finding, nor where two traces part."""

    def __init__(self, record: TraceRecord, evidence: list[Spot], difference: Difference | None, share: float) -> None:
        self._record, self._evidence, self._share = record, evidence, share
        self._addresses = record.addresses()
        self._sites: Numbering[Site | None] = Numbering()
        self._texts: Numbering[str] = Numbering()
        self._notes = [plain(note) for note in record.notes]
        self._wanted_passes = [each.backward for each in evidence]
        wanted_calls = [each.call for each in evidence]
        if difference is not None:
            apart = (pair for pair in difference.at_first() if max(pair.differences.values()) > difference.tolerance)
            self._wanted_passes += [pair.backward for pair in apart][:1]
            wanted_calls += [index for index, address in enumerate(self._addresses) if address == difference.first]
        self._shown = self._shown_calls(wanted_calls)
        self._place: dict[int | None, int] = {None: OUTSIDE}  # of each call, or of the nearest around it that is shown
        places = {index: place for place, index in enumerate(self._shown)}
        for index, call in enumerate(record.calls):
            self._place[index] = places.get(index, self._place[call.parent])

    def selection(self, evidence: Spot) -> Data:
        selection = {"view": "call", "pass": evidence.backward, "call": self._place[evidence.call], "op": evidence.op}
        if evidence.parameter is not None:
            selection |= {"view": "parameters", "parameter": plain(evidence.parameter)}
        return selection

    def data(self) -> Data:
        record = self._record
        calls, passes = self._calls(), self._passes()
        graphs = [data["number"] for data in passes] or [None]  # a forward alone holds memory too
        most = int(_MOST_HOLDERS * self._share) // len(graphs)
        memory = [[number, memory_data(record, number, most, self._sites, self._texts)] for number in graphs]
        site = record.passes[0].site if record.passes else None
        return {
            "name": "" if site is None else f"backward at {plain(site.label)}",
            "summary": f"{count(len(calls), 'call')}, {count(len(record.passes), 'backward pass')}.",
            "notes": self._notes,
            "hasAllCalls": len(calls) == len(record.calls),
            "calls": calls,
            "passes": passes,
            "memory": memory,
            "sites": [site_data(site) for site in self._sites.places],
            "texts": list(self._texts.places),
        }

    def _shown_calls(self, wanted: list[int | None]) -> list[int]:
        calls, most = self._record.calls, int(_MOST_CALL_ROWS * self._share)
        depths: list[int] = []
        for call in calls:
            depths.append(0 if call.parent is None else depths[call.parent] + 1)
        selected = [index for index, call in enumerate(calls) if call.selected]
        if len(selected) > most:
            self._notes.append(f"Thinned: of {len(selected):,} calls, the {most:,} outermost and latest are shown.")
        shown = set(sorted(selected, key=lambda index: (depths[index], -index))[:most])
        for index in wanted:
            while index is not None:
                if calls[index].selected:
                    shown.add(index)
                index = calls[index].parent
        return sorted(shown)

    def _calls(self) -> list[list[object]]:
        last_ops = {self._place[op.call]: index for index, op in enumerate(self._record.ops) if op.kind != "derived"}
        rows: list[list[object]] = []
        for place, index in enumerate(self._shown):
            call = self._record.calls[index]
            names = [plain(self._addresses[index]), self._texts(plain(call.type))]
            rows.append([*names, self._place[call.parent], _kind(call), last_ops.get(place, -1)])
        return rows

    def _passes(self) -> list[Data]:
        record = self._record
        numbers = [number for number in self._wanted_passes if number < len(record.passes)]
        numbers = list(dict.fromkeys([*numbers, *range(len(record.passes))]))[:_MOST_PASSES]
        rows_left, moves_left = _MOST_CALL_ROWS * self._share, _MOST_MOVES * self._share
        passes: list[Data] = []
        for number in numbers:
            backward = record.passes[number]
            if passes:
                rows_left -= len(backward.gradients.keys() & self._shown)
                if rows_left < len(self._shown) / 2 and number not in self._wanted_passes[:3]:
                    break
            positions = list(range(len(backward.steps)))
            if len(positions) <= moves_left:
                moves_left -= len(positions)
            else:
                positions = self._near_evidence(number)
                self._notes.append(
                    f"Thinned: backward {number} has {len(backward.steps):,} ops, too many to explain here. "
                    "t.explain(name) and `gradtap report --explain` have them."
                )
            moves = Moves(record, backward, self._place, self._sites, self._texts).data(positions)
            passes.append({"number": number, **self._pass(backward, len(numbers)), **moves})
        if len(passes) < len(record.passes):
            self._notes.append(
                f"Thinned: only {len(passes)} of {count(len(record.passes), 'backward pass')} are shown."
            )
        return sorted(passes, key=lambda data: data["number"])

    def _near_evidence(self, number: int) -> list[int]:
        ops = {each.op for each in self._evidence if each.backward == number}
        steps = self._record.passes[number].steps
        near: set[int] = set()
        for position, step in enumerate(steps):
            if step.op in ops:
                near.update(range(max(0, position - _AROUND_EVIDENCE), min(len(steps), position + _AROUND_EVIDENCE)))
        return sorted(near)

    def _pass(self, backward: PassRecord, passes: int) -> Data:
        rows = {}
        for call in backward.gradients.keys() & self._shown:
            entries = [
                [gradient.side, plain(gradient.key), gradient.value, _numbers(gradient)]
                for side in ("grad_output", "tap", "grad_input", "grad_params")
                for gradient in gradients.distinct(backward, call, side)
            ]
            size = gradients.norm(backward, call, gradients.output_side(self._record, call))
            rows[self._place[call]] = [short(size), short(gradients.gain(backward, call)), entries]
        return {
            "site": self._sites(backward.site),
            "scale": backward.loss_scale,
            "error": plain(backward.error),
            "rows": rows,
            "parameters": self._parameters(backward, int(_MOST_PARAMETERS * self._share) // passes),
            "split": split_data(backward.split, self._sites),
            "parameterCount": len(backward.params),
        }

    def _parameters(self, backward: PassRecord, most: int) -> list[list[object]]:
        shares = gradients.own_shares(self._record, backward)
        wanted = {each.parameter for each in self._evidence}
        return [
            [self._texts(plain(name)), short(shares[name].norm) if name in shares else None, _statistics(stats)]
            for place, (name, stats) in enumerate(backward.params.items())
            if place < most or name in wanted
        ]
