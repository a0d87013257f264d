"""Backward passes that leave no mark.

`autograd.grad` would fire the user's hooks, add to each retained gradient, and can't cross a reentrant checkpoint. So
the nodes are called one by one, and what reaches a leaf is only handed back.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import loop
from gradtap._capture.results import add
from gradtap._torch import GradFn

Edge = tuple[GradFn, int]  # one output of a node
Flow = dict[Edge, Tensor]  # the gradient that each is sent
Divert = Callable[[Edge, Tensor], Tensor | None]  # is shown what arrives at an edge, and returns what goes on
T = TypeVar("T")


def edge_of(tensor: Tensor) -> Edge:
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def send(flow: Flow, edge: Edge, gradient: Tensor) -> None:
    flow[edge] = add(flow[edge], gradient) if edge in flow else gradient


def in_order(nodes: Iterable[GradFn]) -> list[GradFn]:
    """Each node before those that it sends to, and otherwise as the engine goes, which suits a checkpoint."""
    ranked = sorted(nodes, key=lambda node: (_torch.leaf_of(node) is None, _torch.sequence_number(node)))
    waiting = collections.Counter(parent for node in ranked for parent, _ in node.next_functions)
    known, ordered = set(ranked), []
    ready = [node for node in ranked if not waiting[node]]
    while ready:
        ordered.append(node := ready.pop())
        for parent, _ in node.next_functions:
            waiting[parent] -= 1
            if parent in known and not waiting[parent]:
                ready.append(parent)
    return ordered


class Subgraph:
    """Some nodes of a graph, to be run as often as needed. What they send to other nodes is dropped."""

    def __init__(self, nodes: Collection[GradFn]) -> None:
        self._nodes = set(nodes)
        self._steps = [
            (node, _torch.output_count(node), node.next_functions, _torch.leaf_of(node)) for node in in_order(nodes)
        ]
        self.after_node: dict[GradFn, Callable[[_torch.Gradients], _torch.Gradients]] = {}

    def run(self, seeds: Flow, divert: Divert | None = None) -> dict[Tensor, Tensor]:
        """The gradient of each leaf."""
        flow = dict(seeds)
        leaves: dict[Tensor, Tensor] = {}
        for node, count, edges, leaf in self._steps:
            received = [flow.pop((node, index), None) for index in range(count)]
            if divert is not None:
                received = [None if g is None else divert((node, index), g) for index, g in enumerate(received)]
            if all(gradient is None for gradient in received):
                continue
            if leaf is not None:
                _add_to(leaves, leaf, received[0])
                continue
            if _torch.function_of(node) is None:
                sent = _torch.call_node(node, received)
            else:
                sent = _call_function(node, received, leaves)
            if node in self.after_node:
                sent = self.after_node[node](sent)
            for (parent, index), gradient in zip(edges, sent, strict=True):
                if gradient is not None and parent is not None and parent in self._nodes:
                    send(flow, (parent, index), _torch.fitted(gradient, parent, index))
        return leaves


def _add_to(leaves: dict[Tensor, Tensor], leaf: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        leaves[leaf] = add(leaves[leaf], gradient) if leaf in leaves else gradient


def _call_function(function: GradFn, received: _torch.Gradients, leaves: dict[Tensor, Tensor]) -> _torch.Gradients:
    """A custom Function may run a forward again, call `backward` on it, and read the `.grad` of its own copies."""
    running = _torch.running_pass()
    copies: list[Tensor] = []
    assert running is not None, "custom Functions run inside `in_own_pass`"

    def run_nested(roots: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        flow: Flow = {}
        for root, seed in zip(roots, seeds, strict=True):
            send(flow, edge_of(root), seed)
        with torch.no_grad():
            for leaf, gradient in Subgraph(list(_torch.walk(node for node, _ in flow))).run(flow).items():
                is_copy = not isinstance(leaf, nn.Parameter) and (leaf.grad is None or any(leaf is c for c in copies))
                if is_copy:
                    leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
                    copies.append(leaf)
                else:
                    _add_to(leaves, leaf, gradient)

    outer, running.run_nested = running.run_nested, run_nested
    try:
        # It may edit what it is given, as the engine's own buffers can be.
        return _torch.call_node(function, [None if gradient is None else gradient.clone() for gradient in received])
    finally:
        running.run_nested = outer
        for leaf in copies:
            leaf.grad = None


def in_own_pass(job: Callable[[], T]) -> T:
    """Run `job` as a part of one backward of its own, in which a checkpoint then recomputes just once."""
    results = []

    def run(_: Tensor) -> None:
        alone = _torch.NoCollectives() if _torch.has_other_ranks() else contextlib.nullcontext()
        running = _torch.running_pass()
        assert running is not None
        running.is_extra = True
        with _torch.with_torch_function(), alone:
            results.append(job())

    with loop.silenced(), torch.inference_mode(False):
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(run)
        leaf.backward(retain_graph=True)
    return results.pop()
