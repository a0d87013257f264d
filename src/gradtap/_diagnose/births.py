"""Notes where in the forward each NaN or inf was born, and carries that along with the value."""

import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._capture.recorder import Recorder
from gradtap._measure.stats import dtype_name
from gradtap._ops import hazards, kinds
from gradtap._ops.event import OpEvent
from gradtap._records import Site
from gradtap._torch.tensor_table import TensorTable

_MAKE_NOTHING_NEW = kinds.RESHAPES | kinds.COPIES | kinds.SPLITS | {"detach", "data", "zeros", "ones", "randn", "rand"}


class MaskingOp(NamedTuple):
    """An op such as `where`, which can hide a NaN in the forward but not in the backward."""

    name: str
    site: Site | None


@dataclass(eq=False, slots=True)
class Birth:
    """Where a NaN or inf first appeared."""

    name: str  # of the op; for a value that came from outside, of its first user
    kind: str
    site: Site | None
    call: int | None
    nans: int
    infs: int
    numel: int
    dtype: str
    facts: dict[str, float] = field(default_factory=dict)
    outside: "weakref.ref[Tensor] | None" = None  # data, a parameter or a buffer
    deliberate: bool = False  # a mask's infinity
    mask: "Birth | None" = None  # the deliberate infinity that this op turned into trouble
    hidden_by: MaskingOp | None = None  # an op that took it and gave only finite values
    op: int | None = None  # None if that op has no graph


def _is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() < 2:
        return True
    if not _torch.is_ordinary(tensor):
        return True
    # A finite sum proves it, at a twentieth of the cost of `isfinite`.
    if tensor.dtype is torch.complex32:  # it has almost no ops
        tensor = torch.view_as_real(tensor.resolve_conj())
    total = tensor.sum(dtype=torch.float32 if tensor.dtype is torch.float16 else None).item()
    return math.isfinite(abs(total)) or bool(tensor.isfinite().all())


class Births(Observer):
    needs = (Recorder,)

    def __init__(self, recorder: Recorder) -> None:
        self._context = recorder.context
        self._carried: TensorTable[Birth] = TensorTable()
        self._overwritten: list[Birth] = []
        self.by_op: dict[int, Birth] = {}  # the origin of the NaN or inf in an op's operands or result
        self.in_backward: dict[int, Birth] = {}  # by a custom Function's op

    def of(self, tensor: Tensor) -> Birth | None:
        base = _torch.base(tensor)
        birth = self._carried.get(tensor)
        if birth is None and base is not None:
            return self._carried.get(base)
        return birth

    def before(self, scope: Scope, event: OpEvent) -> None:
        if event.kind in hazards.HAZARDS:
            event.facts.update(hazards.singular_points(event))
        self._overwritten = []
        if event.spelled.in_place and event.inputs and event.kind not in kinds.OVERWRITES:
            target = event.inputs[0]
            if (self.of(target) or not target.requires_grad) and not _is_finite(target):
                self._overwritten = [self.of(target) or self._from_outside(scope, event, target)]

    def after(self, scope: Scope, event: OpEvent) -> None:
        results = event.outputs or event.written
        known = []
        if self._carried:
            known = [birth for tensor in event.inputs if (birth := self.of(tensor))]
        if "empty" in event.kind or not results or (not known and event.kind in _MAKE_NOTHING_NEW):
            return
        spoiled = [tensor for tensor in results if not _is_finite(tensor)]
        if not (spoiled or known):
            return
        birth = self._of_operands(scope, event, known)
        if spoiled:
            birth = self._explain(scope, event, spoiled[0], birth)
            for tensor in spoiled:
                self._carried.set(tensor, birth)
                if event.written and (base := _torch.base(tensor)) is not None:
                    self._carried.set(base, birth)
            if scope.function is not None and scope.function.op is not None and not birth.outside:
                self.in_backward.setdefault(scope.function.op, birth)
        elif birth is not None and event.kind in hazards.SELECTORS and birth.hidden_by is None:
            birth.hidden_by = MaskingOp(event.spelled.name, self._context.locate(scope))
        if birth is not None and event.op is not None:
            self.by_op[event.op] = birth

    def _of_operands(self, scope: Scope, event: OpEvent, known: list[Birth]) -> Birth | None:
        """The birth behind an operand that is not finite. An accident is preferred to a mask."""
        written = {id(tensor) for tensor in event.written}
        spoiled = [tensor for tensor in event.inputs if id(tensor) not in written and not _is_finite(tensor)]
        births = [self.of(tensor) or self._from_outside(scope, event, tensor) for tensor in spoiled]
        # An operand that the op wrote to no longer shows what it held.
        if event.spelled.in_place:
            births += self._overwritten
        elif event.written:
            births += known
        accidents = [birth for birth in births if not birth.deliberate]
        return next(iter(accidents or births), None)

    def _explain(self, scope: Scope, event: OpEvent, result: Tensor, taken: Birth | None) -> Birth:
        """The birth behind a result that is not finite: an operand's, or a new one here."""
        if taken is not None and not taken.deliberate:
            return taken
        if taken is not None and event.kind in hazards.CARRY_MASKS and not result.isnan().any():
            if taken.outside and event.op is not None:  # the line that applies the mask is the one to name
                return self._new(scope, event, result, deliberate=True)
            return taken
        if taken is not None and taken.outside and event.kind not in hazards.SOFTMAXES | {"mul"}:
            taken.deliberate = False
            return taken
        birth = self._new(scope, event, result)
        birth.mask = taken
        constants = [value for value in (*event.args, *event.kwargs.values()) if isinstance(value, float)]
        asked_for = any(map(math.isinf, constants)) or not event.inputs or (event.kind == "log" and event.op is None)
        birth.deliberate = taken is None and not birth.nans and asked_for
        operands = [t for t in event.inputs if _torch.is_ordinary(t) and t.is_floating_point() and t is not result]
        sizes = [operand.abs().max().item() for operand in operands if operand.numel()]
        birth.facts["largest"] = float(max(sizes, default=0))
        if taken is not None and result.dim():
            birth.facts["rows"] = int(result.isnan().any(-1).sum())
        return birth

    def _new(self, scope: Scope, event: OpEvent, tensor: Tensor, *, deliberate: bool = False) -> Birth:
        counts = (int(tensor.isnan().sum()), int(tensor.isinf().sum()), tensor.numel(), dtype_name(tensor.dtype))
        site, call = self._context.locate(scope), scope.current_call
        name, facts = event.spelled.name, dict(event.facts)
        return Birth(name, event.kind, site, call, *counts, facts, deliberate=deliberate, op=event.op)

    def _from_outside(self, scope: Scope, event: OpEvent, tensor: Tensor) -> Birth:
        birth = self._new(scope, event, tensor)
        base = _torch.base(tensor)
        birth.outside = weakref.ref(tensor if base is None else base)
        birth.facts = {}
        birth.deliberate = not (birth.nans or tensor.requires_grad or tensor.is_complex() or tensor.isposinf().any())
        self._carried.set(tensor, birth)
        return birth
