"""Observes one call of `backward` or `grad`: hooks the graph's nodes for just that call, and feeds the ports."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from gradtap import _torch
from gradtap._capture import views
from gradtap._capture.context import Context
from gradtap._capture.graph import Node, Port, Scope, Slot
from gradtap._capture.request import Request
from gradtap._capture.results import Results, Share, Sink, Sum
from gradtap._capture.wiring import Route, Wire, Wiring
from gradtap._measure.meter import Reading

Grads = Sequence[Tensor | None]
CustomFunction = type[torch.autograd.Function]
ABORTED = "the backward raised before it was complete"


class Backward:
    """Before `attach`, an observer may add sinks to the wires, and to `totals`."""

    def __init__(
        self,
        context: Context,
        mode: TorchFunctionMode,
        request: Request,
        wiring: Wiring,
        results: Results,
        *,
        is_nested: bool,
    ) -> None:
        self._context = context
        self._mode = mode
        self.request = request
        self.wiring = wiring
        self.results = results
        self.is_nested = is_nested
        self.totals: dict[Slot, list[Sink]] = defaultdict(list)  # these get the sum of all that a slot is sent
        self.arrived: dict[Slot, Reading] = {}  # totals that were measured, for nodes that hand them on unchanged
        self.expects_edits = False  # by a hook, to a gradient that is on its way to another node too
        self.keeps_graph = False  # though the user did not ask for that; the observer that sets it frees the graph
        self.returned: Sequence[Tensor | None] = ()  # by `grad`, once it has
        self._task: int | None = None
        self._handles: list[RemovableHandle] = []
        self._open: set[Port] = set()
        self._scopes: dict[Node, tuple[tuple[int, int], Scope]] = {}
        self._lock = threading.Lock()  # with several devices the engine has several threads

    def attach(self) -> None:
        wiring = self.wiring
        for port, reason in wiring.unknown.items():
            self.results.give_up(port, reason)
        for port, routes in wiring.routes.items():
            self._connect_port(port, routes)
        self._connect_totals()
        for grad_fn, node in wiring.nodes.items():
            function = _torch.function_of(grad_fn)
            if function is not None:
                self.hook(grad_fn.register_prehook, self._enter_function, node)
            wires = [wire for wire in wiring.outgoing.get(node, ()) if wire.sinks or function is not None]
            if wires or function is not None or self.request.create_graph:
                self.hook(grad_fn.register_hook, self._after_node, node, wires, function)
        for wire, seed in wiring.seeds:
            share = Share(seed)
            for sink in wire.sinks:
                sink(share)

    def hook(self, register: Callable[..., RemovableHandle], method: Callable[..., None], *bound: object) -> None:
        """Have a node's hook call `method(*bound, *gradients)`, in this backward call alone."""

        def hook(*grads: Grads) -> None:
            if self._task is None:
                self._task = _torch.graph_task()
            if self._task == _torch.graph_task() and self._context.active:  # else a nested backward came this way
                with self._lock, self._context.own_work():
                    method(*bound, *grads)

        self._handles.append(register(hook))

    def detach(self, *, failed: bool) -> None:
        for handle in self._handles:
            handle.remove()
        for key, scope in self._scopes.values():
            scope.running = False
            scope.stack.calls.clear()
            self._context.scopes.pop(key, None)
        if failed:
            for port in self._open:
                self.results.give_up(port, ABORTED)
        self.totals.clear()
        for wires in self.wiring.incoming.values():
            for wire in wires:
                wire.sinks.clear()  # they point back here, and may hold part of a sum

    # Wiring up

    def _connect_port(self, port: Port, routes: list[Route]) -> None:
        self._open.add(port)
        deliver = functools.partial(self._deliver, port)
        slot = port.slot
        if any(route.carriers is not None for route in routes):
            summed = Sum(len(routes), deliver)
            for route in routes:
                route.wire.sinks.append(functools.partial(_send_part, route, port, summed))
        elif len(routes) == len(self.wiring.incoming[slot]) and not (slot.hooked and port.before_hooks):
            self.totals[slot].append(deliver)
        else:
            feed([route.wire for route in routes], deliver)

    def _connect_totals(self) -> None:
        """A total of several shares is taken from the engine, which sums them anyway, wherever its node runs."""
        from_engine: dict[_torch.GradFn, list[tuple[int, list[Sink]]]] = defaultdict(list)
        for slot, sinks in self.totals.items():
            wires = self.wiring.incoming[slot]
            grad_fn, index = self.wiring.producers.get(slot, (None, 0))
            wants_total = not slot.shared and (len(wires) > 1 or slot.hooked or self.expects_edits)
            if grad_fn is not None and wants_total and self.wiring.runs(grad_fn):
                from_engine[grad_fn].append((index, sinks))
            else:
                feed(wires, *sinks)
        for grad_fn, outputs in from_engine.items():
            self.hook(grad_fn.register_prehook, _before_node, outputs)

    # While the engine runs

    def _deliver(self, port: Port, share: Share | None) -> None:
        self._open.discard(port)
        self.results.deliver(port, share)

    def _after_node(
        self, node: Node, wires: list[Wire], function: CustomFunction | None, sent: Grads, received: Grads
    ) -> None:
        scope = None if function is None else self._leave_function(node, function, wires, sent)
        if self.request.create_graph:
            self._adopt(node, scope, sent)
        shares: dict[int, Share] = {}  # one for a tensor that goes to several parents
        for wire in wires:
            gradient = sent[wire.index]
            if gradient is None:
                share = None
            elif wire.cast:
                share = Share(gradient.to(wire.slot.dtype))
            elif (share := shares.get(id(gradient))) is None:
                known = self._reading_on_arrival(node, gradient, received) if function is None else None
                share = shares[id(gradient)] = Share(gradient, known)
            for sink in wire.sinks:
                sink(share)

    def _reading_on_arrival(self, node: Node, gradient: Tensor, received: Grads) -> Reading | None:
        """What a reshape or an add hands on has been measured already."""
        if not self.arrived or len(received) != 1 or self.expects_edits:
            return None
        slot = node.slots.get(0)
        if slot is None or slot.shared or not _same_values(gradient, received[0]):
            return None
        return self.arrived.get(slot)

    def _enter_function(self, node: Node, received: Grads) -> None:
        """Follow the Python code of a custom backward, which may run a forward again and a backward of its own."""
        scope = self._context.new_scope(node, node.scope.owner(node.time)[0])
        scope.mark(scope.start, scope.call)
        if (application := node.scope.applications.get(node.time)) is not None:
            for key, call in reversed(application.calls):
                scope.unmatched.setdefault(key, []).append(call)
        where = (threading.get_ident(), _torch.graph_task())
        self._scopes[node] = (where, scope)
        self._context.scopes[where] = scope
        # The engine restores the stack of modes after each node, also if it raises.
        _torch.push_mode_low(self._mode, lowest=True)

    def _leave_function(self, node: Node, function: CustomFunction, wires: list[Wire], sent: Grads) -> Scope:
        where, scope = self._scopes.pop(node)
        scope.running = False
        del self._context.scopes[where]
        _torch.remove_mode(self._mode)
        # A Function that returns a gradient for a tensor has usually taken it from the nested backward's `.grad`.
        returned = set()
        if not _torch.is_checkpoint(function):
            returned = {wire.slot for wire in wires if sent[wire.index] is not None}
        for slot, escape in scope.escapes.items():
            share = self.results.release(escape)
            if slot not in returned:
                for port in self.wiring.ports(slot, node.scope, node.time, taps=False):
                    self.results.deliver(port, share)
        return scope

    def _adopt(self, node: Node, scope: Scope | None, sent: Grads) -> None:
        """The nodes that a node's backward makes belong to the same calls as the node itself."""
        graph = self._context.graph

        def is_old(grad_fn: _torch.GradFn) -> bool:
            return _torch.leaf_of(grad_fn) is not None or graph.known(grad_fn) is not None

        for grad_fn in _torch.walk((gradient.grad_fn for gradient in sent if gradient is not None), is_old):
            new = graph.node(grad_fn, scope or node.scope)
            if scope is None or new.scope is not scope:
                new.scope, new.time = node.scope, node.time
                for observer in self._context.observers:
                    observer.node_derived(self, new, node)


def feed(wires: list[Wire], *sinks: Sink) -> None:
    """Have the sinks get the sum of what the wires carry."""
    if len(wires) == 1:
        wires[0].sinks.extend(sinks)
    else:
        summed = Sum(len(wires), *sinks)
        for wire in wires:
            wire.sinks.append(summed.add)


def _before_node(outputs: list[tuple[int, list[Sink]]], received: Grads) -> None:
    for index, sinks in outputs:
        gradient = received[index]
        share = None if gradient is None else Share(gradient)
        for sink in sinks:
            sink(share)


def _send_part(route: Route, port: Port, summed: Sum, share: Share | None) -> None:
    if share is not None and route.carriers:
        window = None if port.slot is route.wire.slot else port.slot.window
        part = views.take(share.tensor, route.carriers, route.parts, window)
        share = Share(part, share.reading if _same_values(part, share.tensor) else None)
    summed.add(share)


def _same_values(first: Tensor, second: Tensor | None) -> bool:
    """Whether a built-in node, such as a reshape or an add, handed on the very entries it received."""
    if second is None or type(first) is not Tensor or type(second) is not Tensor or first.dtype is not second.dtype:
        return False
    if first.layout is not torch.strided or second.layout is not torch.strided or first.is_nested or first.is_complex():
        return False
    return first.numel() == second.numel() and first.data_ptr() == second.data_ptr() and not first.is_meta
