"""Divides a gradient among the samples while the real pass runs, with no extra one. It needs samples that never meet.

The nodes with no labels that lead to the weights fall into *clusters*: a weight, with the casts, transposes and so on
between it and the nodes that use it. When a cluster's last use has run, each sample's share of every use is known.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._capture import forcing
from gradtap._capture.backward import Backward
from gradtap._split import products
from gradtap._split.extra_passes import Flow, Subgraph, in_order, send
from gradtap._split.formulas import Formula, WeightUse, chunks
from gradtap._split.samples import SampleGraph
from gradtap._split.tally import Tally
from gradtap._torch import GradFn

_SAFE_NORMS = (1e-12, 1e12)  # of a gradient whose parts' squares fit in float32


@dataclass(eq=False)
class _Cluster:
    nodes: set[GradFn]
    uses: list[WeightUse] = field(default_factory=list)
    waiting: int = 0
    formulas: list[tuple[WeightUse, Formula]] = field(default_factory=list)
    sent: Flow = field(default_factory=dict)

    def can_wait_for_last_use(self) -> bool:
        """The engine runs the nodes from the last made to the first, and frees what each saved."""
        last = min(_torch.sequence_number(use.node) for use in self.uses)
        needed = [*self.nodes, *(use.node for use in self.uses if use.calls_again)]
        return not any(_torch.sequence_number(node) > last and _torch.saves_tensors(node) for node in needed)


class InPass:
    def __init__(self, graph: SampleGraph, weights: Collection[Tensor]) -> None:
        self._graph = graph
        self._leading = _leading_to(weights, graph)
        self._clusters = self._find_clusters()
        self._rest: dict[Tensor, Tensor] = {}

    def _find_clusters(self) -> list[_Cluster]:
        graph = self._graph
        cluster_of: dict[GradFn, _Cluster] = {}
        uses = [
            WeightUse(node, position, labels, graph.samples)
            for node, labels in graph.labels.items()
            for position, (parent, _) in enumerate(node.next_functions)
            if parent in self._leading
        ]
        for use in uses:
            cluster = _Cluster(set(), [use])
            for node in _torch.walk([use.edge[0]], lambda node: node not in self._leading):
                cluster.nodes.add(node)
            for other in {cluster_of[node] for node in cluster.nodes if node in cluster_of}:
                larger, smaller = sorted([cluster, other], key=lambda each: -len(each.nodes))
                larger.nodes |= smaller.nodes
                larger.uses += smaller.uses
                cluster_of.update(dict.fromkeys(smaller.nodes, larger))
                cluster = larger
            if len(cluster.uses) == 1:
                cluster_of.update(dict.fromkeys(cluster.nodes, cluster))
        return list(dict.fromkeys(cluster_of.values()))

    def obstacle(self) -> str:
        """Why the samples need a pass each. It is empty if they don't."""
        graph = self._graph
        unforced = (node for node in graph.nodes if forcing.original_of(node) is None)
        for function in filter(None, map(_torch.function_of, unforced)):
            if _torch.is_checkpoint(function):
                return "a checkpoint hides a part of the graph"
            return (
                "a module has a hook" if _torch.is_identity(function) else f"{function.__name__} has its own backward"
            )
        for node in sorted(graph.marks, key=_torch.sequence_number):
            if graph.marks[node].doubt:
                return graph.marks[node].doubt
        for node in graph.nodes:
            if (leaf := _torch.leaf_of(node)) is not None and node in self._leading and _torch.has_hooks(leaf):
                return "a parameter has a hook"
            for parent, index in node.next_functions:
                if parent in graph.labels and index not in graph.labels[parent]:
                    return f"{_torch.name_of(parent)} has results that belong to no one sample"
        if not all(cluster.can_wait_for_last_use() for cluster in self._clusters):
            return "a weight is used several times, by ops that free what they saved in between"
        return ""

    def attach(self, backward: Backward, tally: Tally, guard: Callable[..., None]) -> None:
        """`guard(job, *args)` keeps a failure from the user's backward."""
        tail = [node for node in self._graph.tail if node in self._leading]
        if tail:  # all its nodes are built in, so running them first changes nothing
            self._rest = Subgraph(tail).run(self._graph.seeds)
        clustered = {_torch.leaf_of(node) for cluster in self._clusters for node in cluster.nodes}
        for weight in [weight for weight in self._rest if weight not in clustered]:
            self._finish(tally, weight, None, None)
        by_node = defaultdict(list)
        for cluster in self._clusters:
            cluster.waiting = len(cluster.uses)
            for use in cluster.uses:
                by_node[use.node].append((cluster, use))
        for node, uses in by_node.items():
            backward.hook(node.register_hook, guard, functools.partial(self._after_node, tally, uses))

    def _after_node(
        self, tally: Tally, uses: list[tuple[_Cluster, WeightUse]], sent: _torch.Gradients, received: _torch.Gradients
    ) -> None:
        for cluster, use in uses:
            if (gradient := sent[use.position]) is not None:
                # Another hook or the engine may write to it before the cluster's last use.
                send(cluster.sent, use.edge, gradient.detach() if cluster.waiting == 1 else gradient.detach().clone())
                cluster.formulas.append((use, use.formula(received)))
            cluster.waiting -= 1
            if not cluster.waiting and cluster.formulas:
                self._divide(tally, cluster)
                cluster.formulas, cluster.sent = [], {}

    def _divide(self, tally: Tally, cluster: _Cluster) -> None:
        passes, samples = Subgraph(cluster.nodes), self._graph.samples
        sums = passes.run(cluster.sent)  # over the samples
        wholes = {weight: self._with_rest(weight, gradient) for weight, gradient in sums.items()}
        transposes = [_is_transposed(use.edge[0]) for use, _ in cluster.formulas]
        if len(wholes) == 1 and None not in transposes and not next(iter(wholes)).is_complex():
            ((weight, whole),) = wholes.items()
            found = _of_one_weight([f for _, f in cluster.formulas], list(map(bool, transposes)), whole, samples)
            self._finish(tally, weight, sums[weight], found)
            return
        rows: dict[Tensor, list[Tensor]] = {weight: [] for weight in wholes}
        for chunk in chunks(samples, sum(use.shape.numel() for use, _ in cluster.formulas)):
            flows: list[Flow] = [{} for _ in range(samples)[chunk]]
            for use, formula in cluster.formulas:
                dtype = _torch.widened(cluster.sent[use.edge].new_empty(0)).dtype
                for flow, gradient in zip(flows, formula.gradients(chunk, dtype), strict=True):
                    send(flow, use.edge, _torch.fitted(gradient, *use.edge))
            for flow in flows:
                gradients = passes.run(flow)
                for weight, whole in wholes.items():
                    rows[weight].append(products.gram([gradients.get(weight), whole])[0])
        for weight, found_rows in rows.items():
            self._finish(tally, weight, sums[weight], torch.stack(found_rows))

    def _with_rest(self, weight: Tensor, gradient: Tensor) -> Tensor:
        dense = gradient.to_dense()
        return dense + self._rest[weight] if weight in self._rest else dense

    def _finish(self, tally: Tally, weight: Tensor, of_samples: Tensor | None, found: Tensor | None) -> None:
        whole = self._rest[weight] if of_samples is None else self._with_rest(weight, of_samples)
        tally.add_samples(weight, found, self._rest.pop(weight, None), whole)


def _leading_to(weights: Collection[Tensor], graph: SampleGraph) -> set[GradFn]:
    """The nodes from which a path leads to a weight, past no node with labels."""
    found = set()
    for node in reversed(in_order(graph.nodes)):
        leaf = _torch.leaf_of(node)
        leads = any(parent in found for parent, _ in node.next_functions) if leaf is None else leaf in weights
        if leads and node not in graph.labels:
            found.add(node)
    return found


def _is_transposed(node: GradFn) -> bool | None:
    """Whether the way from here to the weight transposes it. None if it does more than that and cast it."""
    is_transposed = False
    while _torch.leaf_of(node) is None:
        name, (parent, _) = _torch.name_of(node), node.next_functions[0]
        if name not in ("t", "to_copy") or parent is None:
            return None
        is_transposed, node = is_transposed != (name == "t" and len(_torch.output_shape(node, 0)) == 2), parent
    return is_transposed


def _of_one_weight(formulas: list[Formula], transposes: list[bool], whole: Tensor, samples: int) -> Tensor:
    """A row for each sample: its square, and its product with the whole."""
    whole = _torch.widened(whole.T if transposes[0] else whole)
    least, most = _SAFE_NORMS
    if not least < float(torch.linalg.vector_norm(whole)) < most:
        whole = whole.to(products.widest(whole))
    if len(formulas) == 1 and (found := formulas[0].products(whole)) is not None:
        return torch.stack(found, 1)
    rows, flat_whole = [], whole.reshape(-1)
    for chunk in chunks(samples, whole.numel()):
        gradients = formulas[0].gradients(chunk, whole.dtype)
        for formula, is_transposed in zip(formulas[1:], transposes[1:], strict=True):
            more = formula.gradients(chunk, whole.dtype).to(whole.device)
            gradients = gradients + (more.mT if is_transposed != transposes[0] else more)
        gradients = gradients.to(whole.device).reshape(len(gradients), -1)
        rows.append(torch.stack([(gradients * gradients).sum(1), gradients @ flat_whole], 1))
    return torch.cat(rows)
