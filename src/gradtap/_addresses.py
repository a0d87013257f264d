"""Finds a trace's call by its address, or says why there is none."""

import re
from collections import defaultdict

from torch import nn

from gradtap import _torch
from gradtap._capture import omissions
from gradtap._capture.call_log import KeptTensors
from gradtap._capture.recorder import Recorder
from gradtap._errors import GradtapError, listed, near
from gradtap._records import TraceRecord
from gradtap._traced import Tap, Taps, TracedCall


class Addresses:
    def __init__(self, record: TraceRecord, kept: KeptTensors | None, backward: int | None) -> None:
        self._record = record
        self._kept = kept
        self._backward = backward
        self.recorder: Recorder | None = None  # while the trace is open
        self._all: list[TracedCall] = []
        self._by_name: dict[str, list[TracedCall]] = {}

    def _calls_and_taps(self) -> list[TracedCall]:
        record = self._record
        if len(self._all) != len(record.calls):  # an open trace grows
            self._all = [
                TracedCall(record, self._kept, self._backward, index, address)
                for index, address in enumerate(record.addresses())
            ]
            by_name = defaultdict(list)
            for call in self._all:
                if not call._is_tap:
                    by_name[call.name].append(call)
            self._by_name = dict(by_name)
        return self._all

    def _calls_by_name(self) -> dict[str, list[TracedCall]]:
        self._calls_and_taps()
        return self._by_name

    def _idle(self) -> dict[str, str]:
        return self._record.idle if self.recorder is None else omissions.idle(self.recorder)

    def selected(self) -> list[TracedCall]:
        return [call for call in self._calls_and_taps() if call._record.selected and not call._is_tap]

    def taps(self) -> Taps:
        return Taps({call.address: Tap(call) for call in self._calls_and_taps() if call._is_tap})

    def has_root(self) -> bool:
        """Whether a module is named "". None is in a trace of a dict of models, or of no model."""
        return "" in self._calls_by_name() or "" in self._record.idle

    def call_at(self, address: str | nn.Module) -> TracedCall:
        if isinstance(address, nn.Module):
            address = self._name_of(address)
        if not isinstance(address, str):
            raise GradtapError(
                f"An address is a module or a string such as 'layer1.0', not {type(address).__name__}. See t.calls."
            )
        address = self._completed(address)
        by_name = self._calls_by_name()
        name, _, number = address.rpartition("#")
        if address in by_name:
            call = self._only_call(address, by_name[address])
        elif "#" in address and name in by_name and number.isdecimal() and len(number) < 10:
            if int(number) >= len(by_name[name]):
                addresses = listed([call.address for call in by_name[name]])
                raise GradtapError(f"There is no call {address!r}. The calls of that name are {addresses}.")
            call = by_name[name][int(number)]
        else:
            raise GradtapError(self._why_missing(address))
        if not call._record.selected:
            raise GradtapError(f"{address!r} ran, but the trace's `where` did not select it.")
        return call

    def has_call(self, address: str | nn.Module) -> bool:
        try:
            self.call_at(address)
        except GradtapError:
            return False
        return True

    def call_or_tap(self, what: object) -> TracedCall:
        """What `explain` was given. A call comes before a tap of the same name."""
        if isinstance(what, str):
            taps = self.taps()
            names_a_tap = what in taps or what.partition("#")[0] in {tap.name for tap in taps.values()}
            what = taps[what] if names_a_tap and not self.has_call(what) else self.call_at(what)
        elif isinstance(what, nn.Module):
            what = self.call_at(what)
        call = what._call if isinstance(what, Tap) else what
        if not isinstance(call, TracedCall) or call._trace is not self._record:
            raise GradtapError(f"explain takes a call or a tap of this trace, or the name of one, not {what!r}.")
        return call

    def _name_of(self, module: nn.Module) -> str:
        if self._kept is None:
            raise GradtapError("A saved trace holds no modules. Pass the module's name, as in t['layer1.0'].")
        module = _torch.unwrapped_module(module)
        for call in self._calls_and_taps():
            if call.module is module:
                return call.name
        raise GradtapError(f"This {type(module).__name__} did not run as a module of the traced model. See t.calls.")

    def _completed(self, address: str) -> str:
        """The whole address, given the end of its name. A table's `…` stands for the parts that it left out."""
        end, by_name = re.sub(r"#\d+$", "", address), self._calls_by_name()
        if not end or address in by_name or end in by_name:
            return address
        known = [*by_name, *self._idle()]
        if end in known or end in {tap.name for tap in self.taps().values()}:
            return address
        pieces = [re.escape(piece) for piece in end.lstrip(".…").split("…")]
        pattern = re.compile(r"(^|[./])" + r"\.(.*\.)?".join(pieces) + "$")
        names = [name for name in dict.fromkeys(known) if pattern.search(name)]
        if len(names) > 1:
            raise GradtapError(f"{len(names)} names end in {end!r}. Pick one of {listed(names)}.")
        return names[0] + address.removeprefix(end) if names else address

    def _only_call(self, name: str, calls: list[TracedCall]) -> TracedCall:
        if self._backward is not None and len(calls) > 1:  # one pass may have reached only one of them
            calls = [call for call in calls if call._pass() is not None] or calls
        if len(calls) > 1:
            addresses = listed([call.address for call in calls])
            raise GradtapError(f"{name!r} ran {len(calls)} times. Pick one of {addresses}.")
        return calls[0]

    def _why_missing(self, address: str) -> str:
        idle = self._idle()
        name = address.partition("#")[0]
        if name in idle:
            return f"{name!r} never ran as a module: {idle[name]}"
        if address in self.taps():
            return f"{address!r} is a tap, not a call. Read it as t.taps[{address!r}].grad."
        calls = self.selected()
        sentences = [f"There is no call {address!r}.", near(address, (call.address for call in calls))]
        if not calls:
            sentences += self._record.notes
        return " ".join(sentences)
