"""Divides a gradient among the samples, by one extra pass for each. That is exact for any graph.

The *tail* of the graph is what lies between the loss and the last values whose entries belong to samples. A pass
through it stops at those values, and what it brings to a sample's entries is the seed of that sample's own pass.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._split import labels as algebra
from gradtap._split.extra_passes import Divert, Edge, Flow, Subgraph, in_own_pass
from gradtap._split.formulas import only
from gradtap._split.products import Refusal
from gradtap._split.tracking import SampleTracker
from gradtap._torch import GradFn


class SampleGraph:
    """The graph of one pass, with what the forward's labels say of it."""

    def __init__(self, trackers: list[SampleTracker], seeds: Flow, nodes: list[GradFn]) -> None:
        self.seeds, self.nodes = seeds, nodes
        for tracker in trackers:
            self.marks = {node: mark for node in nodes if (mark := tracker.mark_on(node)) is not None}
            if any(mark.is_labelled for mark in self.marks.values()):
                break
        self.labels: dict[GradFn, dict[int, Tensor]] = {
            node: {n: algebra.main_labelling(owners) for n, owners in mark.owners.items() if not owners.is_pooled}
            for node, mark in self.marks.items()
            if mark.is_labelled
        }
        self.tail = list(_torch.walk((node for node, _ in seeds), self.labels.__contains__))
        self._refuse_what_is_unclear(trackers[0])
        self.samples = self._batch_size()
        self.batches = len({mark.batch for mark in self.marks.values()} - {None})
        if any(map(self._is_loss_of_unknown_rows, self.tail)):
            raise Refusal(
                "one of its class losses has a row for each sample, but depends on no input, so the rows could not "
                "be tied to samples. Split by 'terms'"
            )

    def _refuse_what_is_unclear(self, tracker: SampleTracker) -> None:
        for mark in self.marks.values():
            if mark.refusal:
                raise Refusal(mark.refusal)
        for node in self.tail:
            if node in self.marks and self.marks[node].lost:
                raise Refusal(
                    f"the samples could not be followed through {self.marks[node].lost}. Split by 'terms', or "
                    "compute that part with ops that keep the batch on one axis"
                )
            if self._hides_a_reduction(node):
                raise Refusal(
                    f"the custom Function {_torch.function_of(node).__name__} both applies weights and sums over the "
                    "samples, out of sight. Let it return a loss for each sample, or split by 'terms'"
                )
        if not self.labels:
            raise Refusal(
                tracker.bad_call
                or "nothing that the loss was computed from has an entry for each sample. They are counted along "
                "batch_dim of the first tensor that the model is given, in a forward that runs while gradtap is "
                "open, and only through PyTorch's ops. Pass the right batch_dim, or split by 'terms'"
            )

    def _hides_a_reduction(self, node: GradFn) -> bool:
        function = _torch.function_of(node)
        if function is None or not any(parent in self.labels for parent, _ in node.next_functions):
            return False
        if _torch.is_checkpoint(function):
            return True
        is_shared = (parent is not None and self._is_of_weights(parent) for parent, _ in node.next_functions)
        return not _torch.is_identity(function) and any(is_shared)

    def _is_loss_of_unknown_rows(self, node: GradFn) -> bool:
        if not _torch.name_of(node).startswith("nll_loss") or (logits := node.next_functions[0][0]) is None:
            return False
        return _torch.output_shape(logits, 0)[0] == self.samples and self._is_of_weights(node)

    def _is_of_weights(self, node: GradFn) -> bool:
        return not any(other in self.labels for other in _torch.walk([node]))

    def _batch_size(self) -> int:
        sizes = {size for mark in self.marks.values() for owners in mark.owners.values() for size in owners.batch_sizes}
        if len(sizes) > 1:
            raise Refusal(
                f"the loss comes from calls with batches of {' and '.join(map(str, sorted(sizes)))}, so it is not "
                "clear what a sample is. Call backward on each batch's loss by itself, or split by 'terms'"
            )
        return sizes.pop()


def parts(graph: SampleGraph, passes: Subgraph, hooks: Divert) -> Iterator[dict[Tensor, Tensor]]:
    """Each sample's gradient at the leaves, and then the rest."""
    at_cut: Flow = {}

    def cut_off(edge: Edge, gradient: Tensor) -> Tensor | None:
        labels = graph.labels.get(edge[0], {}).get(edge[1])
        if labels is None:
            return hooks(edge, gradient)
        at_cut[edge] = gradient
        if int(labels.min()) > algebra.NOBODY:
            return None
        return hooks(edge, torch.where(labels.to(gradient.device) > algebra.NOBODY, 0, gradient))

    rest = in_own_pass(lambda: passes.run(graph.seeds, cut_off))
    for sample in range(graph.samples):
        seeds = {
            (node, index): only(gradient, graph.labels[node][index], sample)
            for (node, index), gradient in at_cut.items()
            if bool((graph.labels[node][index] == sample + 1).any())
        }
        yield in_own_pass(functools.partial(passes.run, seeds, hooks))
    yield rest
