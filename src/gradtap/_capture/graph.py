"""gradtap's picture of the autograd graph. It holds no node and no tensor, so it keeps nothing alive.

Autograd numbers its nodes in the order they are made, and that number serves as the time. A call is then an
interval of time, and each of its gradients is a `Port`: the sum of what the nodes made in some interval send to
one tensor. For an input that interval is the call itself; for an output it is everything after the call.
"""

import bisect
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._calls.stack import CallStack, Running
from gradtap._records import Side, Site
from gradtap._torch.tensor_table import TensorTable

if TYPE_CHECKING:
    from gradtap._capture.views import Carrier, Window

_OPENS = operator.attrgetter("opens")


@dataclass(eq=False, slots=True)
class Application:
    """What was seen of one `autograd.Function.apply` from inside its forward."""

    function: type[torch.autograd.Function]
    site: Site | None
    given: set[int]  # ids of the tensors passed to it, and of their bases
    clock: int = 0  # when it began, among the writes to memory
    calls: list[tuple[str, int]] = field(default_factory=list)  # by name: a recomputation may run them again


@dataclass(eq=False, slots=True)
class OpenCall(Running):
    """A module or function that is running. One that is not recorded belongs to the call around it."""

    target: Any
    index: int | None  # among the record's calls
    site: Site | None = None
    recorded: bool = False
    is_new: bool = False  # and not the recomputation of one that is on record
    inputs: list[tuple[Tensor, int, "Port | None"]] = field(default_factory=list)  # with their versions at entry
    params: dict[str, Tensor] = field(default_factory=dict)  # those that have ports
    late_exit: _torch.ModuleHook | None = None
    mode_depth: int | None = None  # where the mode was, while it is taken off the stack
    undo: Callable[[], None] | None = None  # puts the caller's own tensors back among its arguments


@dataclass(eq=False, slots=True)
class Scope:
    """Forward code on one thread: the traced block, or the backward of a custom Function, which may recompute."""

    start: int
    function: "Node | None" = None
    call: int | None = None  # the call that applied the function
    running: bool = True
    stack: CallStack[OpenCall] = field(init=False)
    applications: dict[float, Application] = field(default_factory=dict)  # by time
    unmatched: dict[str, list[int]] = field(default_factory=dict)  # the function's calls, by name, last first
    escapes: dict["Slot", "Port"] = field(default_factory=dict)  # gradient sent to tensors from outside
    _times: list[int] = field(default_factory=list)
    _owners: list[tuple[int | None, int | None]] = field(default_factory=list)

    @property
    def current_call(self) -> int | None:
        """The innermost recorded call that is running."""
        if self.stack.calls:
            return self.stack.calls[-1].index
        return self.call

    def is_recomputing(self) -> bool:
        """Whether a non-reentrant checkpoint runs a forward again in here. Its tensors will get no gradient."""
        return self.function is not None and _torch.in_recomputation()

    def mark(self, time: int, call: int | None, op: int | None = None) -> None:
        """From `time` on, new nodes belong to this call, and to this op if one is running."""
        self._times.append(time)
        self._owners.append((call, op))

    def owner(self, time: float) -> tuple[int | None, int | None]:
        """The call and the op that a node made at `time` belongs to."""
        index = bisect.bisect_right(self._times, time)
        if index == 0:
            return None, None
        return self._owners[index - 1]


@dataclass(eq=False, slots=True)
class Node:
    scope: Scope
    time: float
    op: int | None = None
    slots: dict[int, "Slot"] = field(default_factory=dict)
    visible: bool = False  # it made a tensor that the user's code held
    carriers: dict[int, list["Carrier"]] | None = None  # by edge: views that this node's gradient stands for
    parents: list["Slot"] | None = None  # once explored


@dataclass(eq=False, slots=True)
class Port:
    slot: "Slot"
    scope: Scope
    call: int  # -1 for the port that gathers what escapes from a scope
    side: Side
    keys: list[str]
    opens: float
    closes: float = math.inf
    outer: "Port | None" = None  # the port on the same tensor that was open when this one opened
    before_hooks: bool = True  # whether it is upstream of the tensor's native hooks
    unknown: str = ""


@dataclass(eq=False, slots=True)
class Slot:
    """One value in the graph: a tensor between two in-place writes."""

    node: Node | None
    dtype: torch.dtype | None = None  # of a leaf
    value: int | None = None
    hooked: bool = False
    shared: bool = False  # more than one node has stood for it
    hidden_use: Scope | None = None  # used inside a Function of this scope without being passed to it
    window: "Window | None" = None  # for a view: its place in its base,
    source: "tuple[Slot, float] | None" = None  # and what it was made from, and when
    taps: tuple[Port, ...] = ()
    ports: dict[Scope, list[Port]] = field(default_factory=dict)

    def open(self, port: Port) -> Port:
        ports = self.ports.setdefault(port.scope, [])
        port.outer = ports[-1] if ports else None
        while port.outer is not None and port.outer.closes != math.inf:
            port.outer = port.outer.outer
        ports.append(port)
        return port

    def close(self, port: Port, time: int) -> None:
        """Close `port` and those opened inside it: a tensor handed back to a call ends with that call."""
        inner: Port | None = self.ports[port.scope][-1]
        while inner is not None:
            inner.closes = min(inner.closes, time)
            if inner is port:
                break
            inner = inner.outer

    def ports_at(self, scope: Scope, time: float) -> Iterator[Port]:
        """The ports of `scope` that count what a node made at `time` sends here."""
        ports = self.ports.get(scope)
        if ports:
            index = bisect.bisect_right(ports, time, key=_OPENS)
            port = ports[index - 1] if index else None
            while port is not None:
                if time < port.closes:
                    yield port
                port = port.outer


class Graph:
    """Finds the `Node` and `Slot` of a live node or tensor. A node carries its own, in its `metadata`."""

    def __init__(self) -> None:
        self.leaves: TensorTable[Slot] = TensorTable()
        self._key = object()
        self._tagged: list[dict[object, Node]] = []

    def known(self, grad_fn: _torch.GradFn) -> Node | None:
        return grad_fn.metadata.get(self._key)

    def node(self, grad_fn: _torch.GradFn, scope: Scope) -> Node:
        """`scope` is where the node was met; it was made there or in a scope around it."""
        metadata = grad_fn.metadata
        node = metadata.get(self._key)
        if node is None:
            time = _torch.sequence_number(grad_fn)
            while time < scope.start and scope.function is not None:
                scope = scope.function.scope
            node = metadata[self._key] = Node(scope, time)
            if len(self._tagged) < _torch.DEEP:
                self._tagged.append(_torch.held_metadata(grad_fn))
            else:  # it keeps its tag, since holding this dict would now hold the graph
                _torch.free_gently(grad_fn)
        return node

    def edge(self, grad_fn: _torch.GradFn, index: int, scope: Scope) -> Slot:
        leaf = _torch.leaf_of(grad_fn)
        if leaf is not None:
            return self.leaf(leaf)
        node = self.node(grad_fn, scope)
        slot = node.slots.get(index)
        if slot is None:
            slot = node.slots[index] = Slot(node)
        return slot

    def has_slot(self, grad_fn: _torch.GradFn, index: int) -> bool:
        leaf = _torch.leaf_of(grad_fn)
        if leaf is not None:
            return self.leaves.get(leaf) is not None
        return (node := self.known(grad_fn)) is not None and index in node.slots

    def leaf(self, tensor: Tensor) -> Slot:
        slot = self.leaves.get(tensor)
        if slot is None:
            slot = Slot(None, tensor.dtype, hooked=_torch.has_hooks(tensor))
            self.leaves.set(tensor, slot)
        return slot

    def slot(self, tensor: Tensor, scope: Scope) -> Slot:
        """The slot of a tensor that requires a gradient. Views that may be stale go through `Views.slot`."""
        grad_fn = tensor.grad_fn
        if grad_fn is None:
            return self.leaf(tensor)
        slot = self.edge(grad_fn, tensor.output_nr, scope)
        assert slot.node is not None
        slot.node.visible = True
        return slot

    def explore(
        self, start: _torch.GradFn | None, scope: Scope, stop: Callable[[Node], bool] = lambda _: False
    ) -> None:
        """Note the parents of `start` and of the nodes before it, up to `stop`, while they are still alive."""
        met_in = {start: scope}

        def is_done(grad_fn: _torch.GradFn) -> bool:
            if _torch.leaf_of(grad_fn) is not None:
                return True
            node = self.node(grad_fn, met_in[grad_fn])
            return node.parents is not None or stop(node)

        for grad_fn in _torch.walk([start], is_done):
            node = self.node(grad_fn, met_in[grad_fn])
            edges = [(parent, index) for parent, index in grad_fn.next_functions if parent is not None]
            node.parents = [self.edge(parent, index, node.scope) for parent, index in edges]
            met_in.update((parent, node.scope) for parent, _ in edges)

    def clear(self) -> None:
        for metadata in self._tagged:
            metadata.pop(self._key, None)
            metadata.pop(_torch.HELD, None)
        self._tagged.clear()
        self.leaves.clear()
