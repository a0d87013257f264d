"""Follows the samples through a forward, and leaves on the graph's nodes what the backward will need of that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import entries
from gradtap._capture import forcing
from gradtap._capture.backward import Backward
from gradtap._capture.context import Context
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._ops import kinds
from gradtap._ops.event import OpEvent
from gradtap._split import labels as algebra
from gradtap._split import rules
from gradtap._split.labels import NOBODY, Owners
from gradtap._split.rules import LabelledOp
from gradtap._torch.tensor_table import TensorTable

# Nodes inside one op that hand the gradient of each entry on to the entry at the same place in memory's order.
_KEEP_ORDER = frozenset({"view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze", "clone", "to_copy", "add"})
_RECOMPUTED = "a checkpoint or a hook on saved tensors lets each be read only once in a pass"


@dataclass(eq=False, slots=True)
class Mark:
    """What is known of one node. An op that has no operand from the batch leaves an empty one."""

    owners: dict[int, Owners] = field(default_factory=dict)  # by output
    doubt: str = ""  # why a sample's gradient may reach other samples' entries here, or can't be read in the pass
    lost: str = ""  # why its result has no labels, though it may have a batch axis
    refusal: str = ""
    batch: int | None = None  # the call that it ends, if that call's samples were numbered afresh

    @property
    def is_labelled(self) -> bool:
        return any(not owners.is_pooled for owners in self.owners.values())


class _Known(NamedTuple):
    owners: Owners | None
    of_base: Owners | None  # of a view, when this was found: a later write to the base outdates it


class SampleTracker(Observer):
    """It takes the samples to lie along an axis."""

    def __init__(self, context: Context, batch_dim: int) -> None:
        self._context, self._batch_dim = context, batch_dim
        self._known: TensorTable[_Known] = TensorTable()
        self._running: dict[OpEvent, tuple[LabelledOp, int]] = {}
        self._numbered: OpenCall | None = None
        self.bad_call = ""  # why the last outermost call had no batch axis
        self._key = object()

    def mark_on(self, node: _torch.GradFn) -> Mark | None:
        return node.metadata.get(self._key)

    def _mark(self, node: _torch.GradFn) -> Mark:
        if self._key not in node.metadata:
            node.metadata[self._key] = Mark()
        return node.metadata[self._key]

    # Where labels come from

    def call_entered(self, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
        assert call.index is not None
        record = self._context.record.calls[call.index]
        if record.parent is not None or record.kind != "module" or scope.function is not None:
            return
        tensors = {key: t for key, t in entries.tensors(arguments).items() if not isinstance(t, nn.Parameter)}
        if not tensors or self._owners(next(iter(tensors.values()))) is not None:  # as when a loss is a module
            return
        self._label(record.type, arguments, tensors)
        self._numbered = call

    def call_left(self, scope: Scope, call: OpenCall, result: object, outputs: dict[str, Tensor]) -> None:
        if call is self._numbered:
            self._numbered = None
            for tensor in outputs.values():
                if tensor.grad_fn is not None and (mark := self.mark_on(tensor.grad_fn)) is not None:
                    mark.batch = call.index

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        """The next batch is numbered afresh, also if it is picked from this one. The graph's nodes keep their marks."""
        if not (backward.is_nested or backward.request.create_graph) and backward.request.function == "backward":
            self._known = TensorTable()

    def _label(self, module: str, arguments: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        # A plain number, such as the time in an ODE's f(t, x), says nothing of the batch.
        key = next((key for key, tensor in tensors.items() if tensor.dim()), next(iter(tensors)))
        first, axis, holder = tensors[key], self._batch_dim, key.removesuffix(".data")
        if key != holder and f"{holder}.batch_sizes" in tensors:
            order = tensors.get(f"{holder}.sorted_indices")
            self._set(first, algebra.packed(first, tensors[f"{holder}.batch_sizes"], order))
            return
        if not (rules.is_followed(first) and -first.dim() <= axis < first.dim() and first.numel()):
            self.bad_call = (
                f"the first tensor that {module} was given has the shape {_torch.shape(first)}, so it has no "
                f"samples along batch_dim={axis}. Pass the batch_dim that numbers them, or split by 'terms'"
            )
            return
        for tensor in filter(rules.is_followed, tensors.values()):
            has_batch = -tensor.dim() <= axis < tensor.dim() and tensor.shape[axis] == first.shape[axis]
            if has_batch and self._owners(tensor) is None:
                self._set(tensor, algebra.along(axis, tensor.shape))

    def _set(self, tensor: Tensor, owners: Owners | None) -> None:
        base = _torch.base(tensor)
        of_base = None if base is None else self._stored(base)
        self._known.set(tensor, _Known(owners, of_base))
        if (node := tensor.grad_fn) is not None:
            mark = self._mark(node)
            if owners is not None:
                mark.owners[tensor.output_nr] = owners

    def _stored(self, tensor: Tensor) -> Owners | None:
        known = self._known.get(tensor)
        return None if known is None else known.owners

    def _owners(self, tensor: Tensor) -> Owners | None:
        if not rules.is_followed(tensor):
            return None
        known, base = self._known.get(tensor), _torch.base(tensor)
        of_base = None if base is None or base.element_size() != tensor.element_size() else self._stored(base)
        if base is not None and of_base is not None and (known is None or known.of_base is not of_base):
            owners: Owners | None = of_base.having(rules.seen_through(x, base, tensor) for x in of_base.labellings)
        elif known is not None:
            owners = known.owners
        else:
            owners = None
        if (node := tensor.grad_fn) is not None and self.mark_on(node) is None:
            owners = self._after_unseen(tensor, node, owners)
        elif node is not None and owners is None:
            owners = self._mark(node).owners.get(tensor.output_nr)
        if known is None or owners is not known.owners or node is not None:
            self._set(tensor, owners)
        return owners

    def _after_unseen(self, tensor: Tensor, node: _torch.GradFn, owners: Owners | None) -> Owners | None:
        """For the result of nodes that no op was seen to make: a Function's, a script's, or an earlier backward's."""
        if _torch.name_of(node) == "as_strided" and owners is not None:  # a view whose base was written
            return owners
        if (original := forcing.original_of(node)) is not None:
            return self._owners(original)
        doubt = f"{_torch.name_of(node)} {rules.UNKNOWN}"
        sources: list[Owners] = []

        def is_marked(other: _torch.GradFn) -> bool:
            if (leaf := _torch.leaf_of(other)) is not None:
                sources.extend(filter(None, [self._stored(leaf)]))
            elif (mark := self.mark_on(other)) is not None:
                sources.extend(mark.owners.values())
            return leaf is not None or self.mark_on(other) is not None

        if owners is None:
            for _ in _torch.walk([node], is_marked):
                pass
        mark = self._mark(node)
        if owners is not None or not sources:
            mark.doubt = doubt if owners is not None else ""
            return owners
        moved = (rules.carried(labels, tensor.shape) for source in sources for labels in source.labellings)
        found = [labels for labels in moved if labels is not None]
        mark.doubt = doubt
        if not found and tensor.numel() > 1 and not all(source.is_pooled for source in sources):
            mark.lost = _torch.name_of(node)
        return Owners(tuple(algebra.merged(found)[0]), _batch_sizes(sources))

    # Ops

    def before(self, scope: Scope, event: OpEvent) -> None:
        if event.kind in kinds.SHAPE_ONLY or event.kind in kinds.ESCAPES or scope.function is not None:
            return
        owners = {id(tensor): found for tensor in _operands(event) if (found := self._owners(tensor)) is not None}
        if owners:
            shapes = {id(tensor): _torch.shape(tensor) for tensor in event.inputs}
            learning = [tensor for tensor in _operands(event) if tensor.requires_grad]
            self._running = {event: (LabelledOp(event, owners, shapes, learning), _torch.next_sequence_number())}

    def after(self, scope: Scope, event: OpEvent) -> None:
        op, start = self._running.pop(event, (None, 0))
        results = event.inputs[:1] if event.kind == "setitem" else event.outputs
        if op is None:
            for result in results if event.grad_mode else ():
                if result.grad_fn is not None and not any(result is operand for operand in event.inputs):
                    self._note_saving(self._mark(result.grad_fn))
            return
        if not results or not all(map(rules.is_followed, results)) or _returns_its_operand(event, results):
            return
        sizes = _batch_sizes(op.owners.values())
        found = self._follow(op, results)
        if op.batch_size is not None:
            sizes = frozenset({op.batch_size})
        for result, labellings in zip(results, found, strict=True):
            owners = Owners((), sizes).having(labellings)
            is_nobodys = not result.numel() or (labellings and not any(labels.any() for labels in labellings))
            if owners.is_pooled and (is_nobodys or not _pools(op, result)):
                self._set(result, None)
                continue
            if any(result is written for written in event.written):
                self._write_through(result, owners)
            self._set(result, owners)
            if event.grad_mode and result.grad_fn is not None:
                self._mark_nodes(scope, op, result, owners, start)

    def _follow(self, op: LabelledOp, results: list[Tensor]) -> list[rules.Labellings]:
        event, learning = op.event, op.learning
        if sizes := [tensor.numel() for tensor in learning if op.of(tensor)]:
            # A mask or a target does not say whose a gradient is. Data does, where positions are spread over it.
            data = [tensor for tensor in event.inputs if event.kind == "add" and tensor.numel() > max(sizes)]
            op.owners = {id(tensor): op.owners[id(tensor)] for tensor in (*learning, *data) if id(tensor) in op.owners}
        found = rules.follow(op, results)
        shared = [tensor for tensor in learning if not op.of(tensor)]
        takes_pooled = any(id(tensor) in op.owners for tensor in shared)
        if not shared:
            return found
        if event.kind in ("add", "sub") and results[0].numel() == 1:  # a sum of losses, or one with a penalty
            return [[]]
        if takes_pooled:
            op.doubt = rules.MIXES
            is_batch_of_one = _batch_sizes(op.owners.values()) == {1}
            # A running sum over the samples does not belong to the one that was added last.
            return [[labels for labels in each if labels.numel() > 1 or is_batch_of_one] for each in found]
        if any(int(labels.min()) == NOBODY and labels.any() for each in found for labels in each):
            op.doubt = op.doubt or rules.UNKNOWN  # what all samples share now lies among their own entries
        return found

    def _write_through(self, view: Tensor, owners: Owners) -> None:
        """A write to a view is a write to its base."""
        base, before = _torch.base(view), self._stored(view)
        if base is None or base.element_size() != view.element_size():
            return
        of_base = self._stored(base)
        is_same = before is not None and list(map(id, before.labellings)) == list(map(id, owners.labellings))
        if of_base is not None and is_same:
            self._set(base, of_base)
        elif view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous():
            self._set(base, owners.having(algebra.reshaped(x, view.shape, base.shape) for x in owners.labellings))
        else:
            nobody = torch.zeros((1,) * base.dim(), dtype=algebra.DTYPE, device="cpu")
            storage = rules.laid_out(of_base.labellings[0] if of_base and of_base.labellings else nobody, base)
            window = storage.as_strided(view.shape, view.stride(), view.storage_offset())
            window[...] = owners.labellings[0] if owners.labellings else algebra.SEVERAL
            labels = algebra.compact(storage.as_strided(base.shape, base.stride(), base.storage_offset()))
            self._set(base, owners.having([labels]))

    def _mark_nodes(self, scope: Scope, op: LabelledOp, result: Tensor, owners: Owners, start: int) -> None:
        node, base = result.grad_fn, _torch.base(result)
        assert node is not None
        is_whole = len(owners.labellings) == 1 and int(owners.labellings[0].min()) != algebra.SEVERAL
        doubt = op.doubt or ("" if is_whole else rules.MIXES)
        # Once a view is written, only its base's node is still in the graph.
        nodes = [node]
        if base is not None and base.grad_fn is not None and _torch.sequence_number(base.grad_fn) >= start:
            nodes.append(base.grad_fn)
        for mark in map(self._mark, nodes):
            self._note_saving(mark)
            if doubt and not owners.is_pooled:
                mark.doubt = f"{self._describe(scope, op)} {doubt}"
            if op.is_lost:
                mark.lost = self._describe(scope, op)
            if op.time_axis is not None:
                mark.refusal = (
                    f"{self._describe(scope, op)} reads the axis batch_dim={self._batch_dim} as time, and another as "
                    f"the batch. Pass batch_dim={int(not self._batch_dim)}, or check the layer's batch_first"
                )
        if is_whole:
            self._mark_inside(node, result, owners, start)
        if op.inner_rows is not None:
            self._mark_products(node, owners, op.inner_rows, start)

    def _describe(self, scope: Scope, op: LabelledOp) -> str:
        site = self._context.locate(scope)
        return op.event.spelled.name + ("" if site is None else f" at {site.label}")

    def _note_saving(self, mark: Mark) -> None:
        if _torch.saves_through_hooks():
            mark.doubt = mark.doubt or _RECOMPUTED

    def _mark_inside(self, node: _torch.GradFn, result: Tensor, owners: Owners, start: int) -> None:
        """A linear layer on a sequence ends with a view, and the product before that needs labels of its own."""
        while _torch.name_of(node) in _KEEP_ORDER:
            parent, index = node.next_functions[0]
            if parent is None or _torch.leaf_of(parent) is not None or _torch.sequence_number(parent) < start:
                return
            shape = _torch.output_shape(parent, index)
            if shape.numel() != result.numel():
                return
            labels = algebra.reshaped(owners.labellings[0], result.shape, shape)
            self._mark(parent).owners[index] = owners.having([labels])
            node = parent

    def _mark_products(self, last: _torch.GradFn, owners: Owners, batch: Tensor, start: int) -> None:
        """Those inside attention and recurrent layers, whose rows go through the batch once for each time step."""
        for node in _torch.walk([last], lambda node: _torch.sequence_number(node) < start):
            name = _torch.name_of(node)
            if name in ("addmm", "mm"):
                rows = _torch.output_shape(node, 0)[0]
                self._mark(node).owners[0] = owners.having([algebra.compact(batch.repeat(rows // len(batch))[:, None])])
            elif name == "add" and _is_bias_after_product(node):
                self._mark(node).owners[0] = owners.having([batch.view(1, -1, 1)])


class ListTracker(SampleTracker):
    """It takes a list of tensors for a list of samples, as a detector does. It counts where no axis leads anywhere."""

    _has_seen_a_list = False

    def _label(self, module: str, arguments: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        given = next(iter(arguments.values()))
        if isinstance(given, list | tuple) and all(isinstance(each, Tensor) for each in given):
            self._has_seen_a_list = True
            for number, tensor in enumerate(given):
                labels = torch.full((1,) * tensor.dim(), number + 1, dtype=algebra.DTYPE, device="cpu")
                self._set(tensor, Owners((labels,), frozenset({len(given)})))

    def before(self, scope: Scope, event: OpEvent) -> None:
        if self._has_seen_a_list:
            super().before(scope, event)

    def after(self, scope: Scope, event: OpEvent) -> None:
        if self._has_seen_a_list:
            super().after(scope, event)

    def call_entered(self, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
        if isinstance(next(iter(arguments.values()), None), list | tuple):
            super().call_entered(scope, call, arguments)


def _is_bias_after_product(add: _torch.GradFn) -> bool:
    view = add.next_functions[0][0]
    if view is None or _torch.name_of(view) != "unsafe_view" or len(_torch.output_shape(add, 0)) != 3:
        return False
    product = view.next_functions[0][0]
    return product is not None and _torch.name_of(product) == "mm"


def _operands(event: OpEvent) -> list[Tensor]:
    """The tensors whose values it reads."""
    if event.kind in kinds.FIRST_ONLY:
        return event.inputs[:1]
    return [tensor for tensor in event.inputs[event.kind == "copy" :] if tensor.is_nested or tensor.numel()]


def _returns_its_operand(event: OpEvent, results: list[Tensor]) -> bool:
    is_written = event.written or event.spelled.in_place
    return not is_written and all(any(result is operand for operand in event.inputs) for result in results)


def _pools(op: LabelledOp, result: Tensor) -> bool:
    """Whether a result with no labels can pass a gradient on to the samples. A lookup in a table does not."""
    return result.requires_grad and any(id(tensor) in op.owners for tensor in op.learning)


def _batch_sizes(sources: Iterable[Owners]) -> frozenset[int]:
    return frozenset(size for owners in sources for size in owners.batch_sizes)
