"""A pass's ops, forks and rewrites, in the words of `explain`. The page cuts each call's flow out of them."""

from collections.abc import Mapping

from gradtap._analysis.explain import PassIndex
from gradtap._output.page.data import Data, Numbering, short
from gradtap._records import PassRecord, Site, Stats, TraceRecord
from gradtap._words import number, plain, title

_MOST_SHARES = 12  # of a fork
_MOST_REWRITES = 24_000


def _size(stats: Stats | None) -> str:
    if stats is None:
        return "no gradient"
    return f"norm {number(stats.norm)} (mean {number(stats.mean)})"


class Moves:
    """Each is a plain list, whose entries trace/model.js names."""

    def __init__(
        self,
        record: TraceRecord,
        backward: PassRecord,
        place: Mapping[int | None, int],
        sites: Numbering[Site | None],
        texts: Numbering[str],
    ) -> None:
        self._record, self._backward, self._index = record, backward, PassIndex(record, backward)
        self._place, self._sites, self._texts = place, sites, texts

    def data(self, positions: list[int]) -> Data:
        """Of the steps at these positions in the pass."""
        values = {flow.value for position in positions for flow in self._backward.steps[position].sent}
        return {
            "hasAllMoves": len(positions) == len(self._backward.steps),
            "moves": [self._move(position) for position in positions],
            "forks": {value: self._fork(value) for value in values if len(self._index.consumers[value]) > 1},
            "rewrites": self._rewrites(),
        }

    def _text(self, text: str) -> int:
        return self._texts(plain(text))

    def _op(self, index: int) -> list[int]:
        op = self._record.ops[index]
        owner = "" if op.call is None else title(self._index.addresses[op.call])
        return [index, self._text(op.name), self._text(owner), self._sites(op.site), self._place[op.call]]

    def _move(self, position: int) -> list[object]:
        index, step = self._index, self._backward.steps[position]
        move = index.move(step)
        role = "op"
        if index.only_rearranges(move, step):
            role = "reshape"
        elif move.kind == "gate" or (move.received is None and not step.sent):
            role = "silent"
        flows = sorted(step.sent, key=lambda flow: flow.position)
        sent = [[flow.value, short(flow.stats.norm), self._text(index.parameter(flow.value))] for flow in flows]
        spoiled = move.nonfinite if move.born_here else 0
        about = [self._text(role), self._text(move.reason), short(move.received), step.received, sent, spoiled]
        return [self._op(step.op), position, *about]

    def _fork(self, value: int) -> list[object]:
        index = self._index
        fork, consumers = index.fork(value, set(), {}, ""), index.consumers[value]
        shares = [[self._op(op), short(flow.stats.norm)] for op, flow in consumers[:_MOST_SHARES]]
        total = None if fork.total is None else short(fork.total.norm)
        return [self._text(fork.name), self._named_as(value), total, self._text(fork.reason), len(consumers), shares]

    def _named_as(self, value: int) -> list[int]:
        """The values that give it their key as its name, in a call that has one of them as an input."""
        found = []
        for candidate in (value, self._index._before_reshapes(value)):
            if candidate in self._index.taps:
                break
            found.append(candidate)
            if self._record.values[candidate].name:
                break
        return found

    def _rewrites(self) -> list[list[object]]:
        rewrites: list[list[object]] = []
        for call, changes in self._backward.replaced.items():
            for change in changes:
                what = f"{change.key!r} of {title(self._index.addresses[call])}"
                text = f"{what} went from {_size(change.before)} to {_size(change.after)}"
                hook = [plain(change.hook), self._sites(change.site), change.side, plain(text)]
                rewrites.append([self._place[call], change.step, *hook])
        return rewrites[:_MOST_REWRITES]
