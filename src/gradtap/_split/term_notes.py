"""Notes, as a forward runs, what the terms of its loss will be called."""

import re
from dataclasses import dataclass, field

from torch import Tensor

from gradtap import _torch
from gradtap._calls import source
from gradtap._capture.context import Context
from gradtap._capture.graph import OpenCall, Scope
from gradtap._capture.observer import Observer
from gradtap._ops import kinds
from gradtap._ops.event import OpEvent
from gradtap._records import Site
from gradtap._split.extra_passes import Edge
from gradtap._torch import GradFn

_COMBINING = kinds.JOINS | kinds.family("add sub mul div neg sum mean")
_ASSIGNED = re.compile(r"""(?:[\w.]+\.)?(\w+)(?:\[["'](\w+)["']\])?(?:\s*:[^=]+)? = """)
_LARGEST_DICT = 64  # that is searched for a term


@dataclass(eq=False, slots=True)
class Note:
    """Of one value in the graph."""

    op: str = ""
    site: Site | None = None
    is_in_model: bool = False
    is_loss: bool = False  # the result of one of PyTorch's losses, whose own sums are not the user's terms
    tap: str = ""
    key: str = ""  # in a dict that a model returned
    variable: str = ""
    value: Tensor | None = None
    used_at: set[str] = field(default_factory=set)

    def assigned_name(self) -> str:
        """The variable that its line assigns, unless that line goes on to use it."""
        if self.site is None or self.site.label in self.used_at or not (found := _ASSIGNED.match(self.site.source)):
            return ""
        return found[2] or found[1]


class TermNotes(Observer):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._key = object()

    def on(self, edge: Edge) -> Note:
        node, index = edge
        return node.metadata.get(self._key, {}).get(index) or Note()

    def _note(self, node: GradFn, tensor: Tensor) -> Note:
        return node.metadata.setdefault(self._key, {}).setdefault(tensor.output_nr, Note())

    def tapped(self, scope: Scope, call: int, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            self._note(tensor.grad_fn, tensor).tap = self._context.record.calls[call].name

    def call_left(self, scope: Scope, call: OpenCall, result: object, outputs: dict[str, Tensor]) -> None:
        for key, tensor in dict.items(result) if isinstance(result, dict) else ():
            if isinstance(key, str) and isinstance(tensor, Tensor) and tensor.grad_fn is not None and _is_small(tensor):
                self._note(tensor.grad_fn, tensor).key = key

    def before(self, scope: Scope, event: OpEvent) -> None:
        if event.kind not in _COMBINING or not event.grad_mode:
            return
        # Outside a model, two large tensors may be losses for each pixel or token. Inside one they are activations.
        is_sum_outside = event.kind in ("add", "sub") and scope.current_call is None
        operands = [tensor for tensor in event.inputs if tensor.requires_grad and (is_sum_outside or _is_small(tensor))]
        if operands:
            self.note_use(scope, operands)

    def note_use(self, scope: Scope, tensors: list[Tensor]) -> None:
        names, site = _variables(tensors), self._context.locate(scope)
        for tensor in tensors:
            if tensor.grad_fn is not None:
                note = self._note(tensor.grad_fn, tensor)
                note.variable = names.get(id(tensor), note.variable)
                note.value = tensor.detach().clone() if _is_small(tensor) else None
                note.used_at.update([] if site is None else [site.label])

    def after(self, scope: Scope, event: OpEvent) -> None:
        for tensor in event.outputs if event.grad_mode else ():
            is_wanted = _is_small(tensor) or event.kind in ("add", "sub")
            if tensor.grad_fn is not None and is_wanted and not self.on((tensor.grad_fn, tensor.output_nr)).op:
                note = self._note(tensor.grad_fn, tensor)
                note.op, note.site = event.spelled.name, self._context.locate(scope)
                note.is_loss = event.kind in kinds.LOSSES or event.kind.endswith("_loss")
                note.is_in_model = scope.current_call is not None


def _is_small(tensor: Tensor) -> bool:
    """Whether it may be a loss, or one for each sample."""
    return not tensor.is_nested and sum(size > 1 for size in tensor.shape) <= 1


def _variables(tensors: list[Tensor]) -> dict[int, str]:
    """What the running line calls these tensors, by id: a variable, or a key of a dict in one."""
    frame = next(source.visible_frames(), None)
    if frame is None:
        return {}
    wanted, words = set(map(id, tensors)), set(re.findall(r"\w+", source.site_of(frame).source))
    found: dict[int, tuple[int, str]] = {}  # each with its rank

    def offer(value: object, name: str, rank: int) -> None:
        if id(value) in wanted and name.isidentifier() and rank < found.get(id(value), (rank + 1,))[0]:
            found[id(value)] = (rank, name)

    for name, value in _torch.variables(frame).items():
        offer(value, name, 1 if name in words else 2)
        if isinstance(value, dict) and len(value) <= _LARGEST_DICT:
            for key, member in dict.items(value):
                if isinstance(key, str):
                    offer(member, key, 0)  # a loop over a dict calls each value by the same name
    return {key: name for key, (_, name) in found.items()}
