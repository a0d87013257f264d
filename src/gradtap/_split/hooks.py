"""Repeats what the user's own hooks did to the real pass, without calling them again.

A hook that scales, masks, reverses or clips a gradient multiplies each entry by some gain. Each part gets that gain.
"""

import functools

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._capture.backward import Backward, feed
from gradtap._capture.results import Share
from gradtap._split.extra_passes import Edge, Subgraph
from gradtap._split.products import Refusal


class HookGains:
    def __init__(self, backward: Backward) -> None:
        self._before: dict[object, Tensor] = {}
        self._at_edges: dict[Edge, Tensor] = {}  # of hooks on tensors
        self._at_nodes: dict[_torch.GradFn, dict[int, Tensor]] = {}  # of full hooks on modules
        self._is_entrywise = True
        wiring = backward.wiring
        for slot, wires in wiring.incoming.items():
            if slot.hooked and slot in wiring.producers:
                edge = wiring.producers[slot]
                feed(wires, functools.partial(self._note_before, edge))
                backward.totals[slot].append(functools.partial(self._note_after, edge))
        for node in wiring.nodes:
            if (function := _torch.function_of(node)) is not None and _torch.is_native_hook(function):
                backward.hook(node.register_prehook, self._note_received, node)
                backward.hook(node.register_hook, self._note_sent, node)

    def _note_before(self, edge: Edge, share: Share | None) -> None:
        if share is not None:
            self._before[edge] = share.tensor.clone()

    def _note_after(self, edge: Edge, share: Share | None) -> None:
        if share is not None and (gain := self._gain(edge, share.tensor)) is not None:
            self._at_edges[edge] = gain

    def _note_received(self, node: _torch.GradFn, received: _torch.Gradients) -> None:
        self._before.update({(node, "sent", n): g.clone() for n, g in enumerate(received) if g is not None})

    def _note_sent(self, node: _torch.GradFn, sent: _torch.Gradients, received: _torch.Gradients) -> None:
        for place, gradient in enumerate(sent):
            if gradient is not None and (gain := self._gain((node, "sent", place), gradient)) is not None:
                self._at_nodes.setdefault(node, {})[place] = gain

    def _gain(self, key: object, after: Tensor) -> Tensor | None:
        """None if the hook changed nothing."""
        before = self._before.pop(key, None)
        if before is None or before.is_sparse or torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
            return None
        rounding = 8 * torch.finfo(before.dtype).eps
        before, after = _torch.widened(before), _torch.widened(after)
        peak = before.abs().argmax()
        factor = after.reshape(-1)[peak] / before.reshape(-1)[peak]
        if torch.allclose(after, before * factor, rtol=rounding, atol=0):
            return factor
        gain = torch.where(before == after, 1, after / before)
        # Anything but a mask or a clip may have mixed entries, or added to them, and then no part has a claim to it.
        if gain.is_complex() or not bool(((gain >= 0) & (gain <= 1)).all()):
            self._is_entrywise = False
        return gain

    def lend_to(self, graph: Subgraph) -> None:
        if not self._is_entrywise:
            raise Refusal(
                "a hook changed the gradient in another way than by scaling, masking or clipping it, so the parts "
                "would not sum to it. Split a step that runs without that hook"
            )
        for node, gains in self._at_nodes.items():
            graph.after_node[node] = functools.partial(_apply_each, gains)

    def divert(self, edge: Edge, gradient: Tensor) -> Tensor:
        gain = self._at_edges.get(edge)
        return gradient if gain is None else (gradient * gain).to(gradient.dtype)


def _apply_each(gains: dict[int, Tensor], sent: _torch.Gradients) -> _torch.Gradients:
    return [g * gains[place] if g is not None and place in gains else g for place, g in enumerate(sent)]
