"""What a trace notes of gradients beyond their statistics: how a fork's shares agree."""

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from gradtap import _torch
from gradtap._capture.backward import Backward, feed
from gradtap._capture.context import Context
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._capture.results import Results, Share
from gradtap._capture.wiring import Wire
from gradtap._measure.meter import Fetched
from gradtap._records import Opposed, PassRecord

# A fork's shares are held until the last one comes, so these bound the memory.
_MOST_SHARES, _MOST_ENTRIES = 32, 1 << 24


def _is_plain(tensor: Tensor) -> bool:
    return _torch.is_ordinary(tensor) and not tensor.is_complex() and tensor.numel() > 0


class _Fork:
    def __init__(self, waiting: int, done: Callable[[dict[int, Tensor]], None]) -> None:
        self._waiting, self._done = waiting, done
        self._most = _MOST_ENTRIES // waiting
        self._shares: dict[int, Tensor] = {}

    def add(self, op: int, share: Share | None) -> None:
        if share is not None and _is_plain(share.tensor) and share.tensor.numel() <= self._most:
            flat = _torch.widened(share.tensor).flatten()
            self._shares[op] = flat / flat.abs().amax()  # or the squares of a tiny gradient would be zero
        self._waiting -= 1
        if not self._waiting:
            shares, self._shares = self._shares, {}
            if len(shares) > 2 and len({each.numel() for each in shares.values()}) == 1:
                self._done(shares)


class ShareLog(Observer):
    op_kinds = frozenset()

    def __init__(self, context: Context) -> None:
        self._context = context
        self._to_write: dict[Results, list[Callable[[], None]]] = defaultdict(list)  # once the numbers have come

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        results = backward.results
        for slot, wires in backward.wiring.incoming.items():
            if slot.value is None:
                continue
            senders: dict[int, list[Wire]] = defaultdict(list)
            for wire in wires:
                if wire.node is not None and wire.node.op not in (None, slot.node and slot.node.op):
                    senders[wire.node.op or 0].append(wire)
            if 2 < len(senders) <= _MOST_SHARES:
                fork = _Fork(len(senders), functools.partial(self._compare, results, slot.value))
                for op, group in senders.items():
                    feed(group, functools.partial(fork.add, op))

    def _compare(self, results: Results, value: int, shares: dict[int, Tensor]) -> None:
        rows = torch.stack(list(shares.values()))
        raw = rows @ rows.T
        rows -= rows.mean(1, keepdim=True)
        products = self._context.meter.fetch(torch.stack([raw, rows @ rows.T]))
        self._to_write[results].append(functools.partial(_note_opposed, results.record, value, list(shares), products))

    def pass_ended(self, results: Results, error: BaseException | None) -> None:
        writes = self._to_write.pop(results, [])
        if writes:
            self._context.meter.collect()
        for write in writes:
            write()


def _note_opposed(record: PassRecord, value: int, ops: list[int], products: Fetched) -> None:
    raw, centred = products.values.reshape(2, len(ops), len(ops))
    known = numpy.isfinite(raw.diagonal())  # a share of zeros has no direction
    if known.sum() < 2:
        return
    has_variance = (centred.diagonal() > 1e-6 * raw.diagonal())[known].all()  # a constant share has none to correlate
    table = centred if has_variance else raw
    table = table / numpy.sqrt(numpy.outer(table.diagonal(), table.diagonal()))
    numpy.fill_diagonal(table, numpy.nan)
    first, second = divmod(int(numpy.nanargmin(table)), len(ops))
    least = float(table[first, second].clip(-1, 1))
    record.opposed[value] = Opposed((ops[first], ops[second]), "correlation" if has_variance else "cosine", least)
