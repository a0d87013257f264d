"""`unused`: weights that get a gradient, and are in no optimizer."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from gradtap import _torch
from gradtap._calls import loop, setup
from gradtap._capture.backward import Backward
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._capture.recorder import Recorder
from gradtap._diagnose import wording
from gradtap._diagnose.evidence import Earlier
from gradtap._diagnose.loop.accounts import Accounts
from gradtap._diagnose.loop.modes import Freezing
from gradtap._diagnose.loop.training import KnownOptimizer, Training
from gradtap._ops import kinds
from gradtap._records import FindingRecord, OpRecord, Severity, Site
from gradtap._torch.tensor_table import TensorTable

_MOST = 4096
Why = Literal[
    "in forward",
    "cast",
    "in a list",
    "unregistered",
    "late",
    "instead",
    "unfrozen",
    "empty group",
    "after the trained",
    "left out",
]
_WORDS: dict[Why, tuple[Severity, str, str]] = {
    "in forward": (
        "error",
        "These weights are made inside a forward, after the optimizer, which therefore doesn't hold them.",
        "Make the layer once, in __init__. Where its size depends on the input, use a lazy module such as "
        "nn.LazyLinear.",
    ),
    "cast": (
        "error",
        "Moving, casting or scaling an nn.Parameter gives a plain copy, which no module registers and no optimizer "
        "holds.",
        "Do that to the tensor first, as in nn.Parameter(x.to(device)), or move the whole module.",
    ),
    "in a list": (
        "error",
        "These layers are not registered with the model, so model.parameters() leaves them out.",
        "Keep them in an nn.ModuleList or nn.ModuleDict, not in a plain list or dict.",
    ),
    "unregistered": (
        "warning",
        "These parameters are registered with no module that ran, and no optimizer holds them.",
        "Assign each to a module as it is, or keep them in an nn.ParameterList; or hand them to the optimizer.",
    ),
    "late": (
        "error",
        "The optimizer was made before these weights were put into the model, so it doesn't hold them.",
        "Make the optimizer after the last change to the model.",
    ),
    "instead": (
        "error",
        "The loop has gone over to these weights, but the optimizer still holds the old ones.",
        "Load the values into the model that you train, with load_state_dict, or make a new optimizer.",
    ),
    "unfrozen": (
        "warning",
        "These weights were unfrozen after the optimizer was made, and it doesn't hold them.",
        "Add them with optimizer.add_param_group, or give it all parameters from the start.",
    ),
    "empty group": (
        "warning",
        "No optimizer holds these weights, and one of this optimizer's groups is empty.",
        "Check how that group is picked. A generator such as model.parameters() can be read only once.",
    ),
    "after the trained": (
        "warning",
        "They are in training mode, and come after the layers that learn, but no optimizer holds them.",
        "Give them to the optimizer. If they should stay as they are, freeze them with requires_grad_(False).",
    ),
    "left out": (
        "note",
        "They are in no optimizer that stepped.",
        "Give them to the optimizer. If they should stay as they are, requires_grad_(False) also saves their backward.",
    ),
}


@dataclass
class _Orphan:
    parameter: "weakref.ref[Tensor]"
    key: int
    name: str
    why: Why
    made_at: Site | None
    used_at: Site | None
    optimizer: KnownOptimizer


class Optimizers(Observer, loop.LoopListener, setup.SetupListener):
    """Which parameters the steps in a trace took, and which they left out."""

    needs = (Recorder, Training, Accounts, Freezing)
    op_kinds = frozenset[str]()

    def __init__(self, recorder: Recorder, training: Training, accounts: Accounts, freezing: Freezing) -> None:
        self._freezing = freezing
        self._context, self._training, self._accounts = recorder.context, training, accounts
        self.trained: set[frozenset[int]] = set()  # the parameters of each optimizer that stepped after a backward
        self._made_in_forward: TensorTable[bool] = TensorTable()
        self._first_user: TensorTable[int] = TensorTable()  # an op
        self._reached: list[weakref.ref[Tensor]] = []  # for the first time, since the last step
        self._short_lived: deque[Tensor] = deque(maxlen=8)  # of those, some that may die with their graph
        self._orphans: list[_Orphan] = []

    def parameter_made(self, parameter: Tensor) -> None:
        scope = self._context.live_scope()
        if scope is not None and scope.current_call is not None:
            self._made_in_forward.set(parameter, True)

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        for leaf in backward.wiring.leaves if backward.request.function == "backward" else ():
            if isinstance(leaf, nn.Parameter) and self._first_user.get(leaf) is None:
                wires = backward.wiring.incoming.get(self._context.graph.leaf(leaf), ())
                users = [wire.node.op for wire in wires if wire.node is not None and wire.node.op is not None]
                if users and not (self._training.is_scratch(leaf) or _torch.is_trained_through_views(leaf)):
                    self._first_user.set(leaf, min(users))
                    self._reached.append(weakref.ref(leaf))
                    if self._made_in_forward.get(leaf) and self._training.optimizers:
                        self._short_lived.append(leaf)

    def after_step(self, step: loop.RunningStep) -> None:
        known = self._training.of(step.optimizer)
        if self._context.scope() is None or step.skipped or step.in_backward or not self._context.record.passes:
            return
        self.trained.update(self._training.of(optimizer).held for optimizer in (step.optimizer, *step.inner))
        reached, self._reached = [p for reference in self._reached if (p := reference()) is not None], []
        self._short_lived.clear()
        unheld = [parameter for parameter in reached if not self._training.is_held(parameter)]
        unheld.sort(key=lambda parameter: self._first_user.get(parameter) or 0)
        if unheld and len(self._orphans) < _MOST:
            with _torch.unseen():
                self._note_orphans(unheld, known)

    def _note_orphans(self, unheld: list[Tensor], known: KnownOptimizer) -> None:
        names = self._context.names
        owners = {id(p): module for _, module in names.modules() for p in _torch.own_parameters(module).values()}
        models = [set(map(id, root.parameters())) for root in names.roots().values()]
        trained = [self._first_user.get(parameter) for parameter in known.live_parameters() if id(parameter) in owners]
        first_trained = min((op for op in trained if op is not None), default=None)
        named = {id(parameter): name for name, parameter in names.parameters().items()}
        for parameter in unheld:
            name = named.get(id(parameter)) or self._training.names_of([parameter])[0]
            user = self._first_user.get(parameter) or 0
            op = self._context.record.ops[user]
            model = next((model for model in models if id(parameter) in model), None)
            why = self._why_unregistered(parameter, op, id(parameter) in owners, is_registered=model is not None)
            if why is None and model is not None:
                is_training = id(parameter) in owners and owners[id(parameter)].training
                is_after = first_trained is not None and user > first_trained and is_training
                why = self._why_left_out(parameter, known, model, is_after_trained=is_after)
                why = self._why_only_now(parameter, known, why) if known.steps > 1 and why != "late" else why
            if why is not None and parameter.grad is not None:
                made_at = self._training.made_at(parameter)
                self._orphans.append(_Orphan(weakref.ref(parameter), id(parameter), name, why, made_at, op.site, known))

    def _why_unregistered(
        self, parameter: Tensor, user: OpRecord, has_owner: bool, *, is_registered: bool
    ) -> Why | None:
        if self._made_in_forward.get(parameter):
            return "in forward"
        if is_registered:
            return None
        if has_owner:
            return "in a list"
        is_copied = user.kind in kinds.CASTS or user.site == self._training.made_at(parameter)
        if is_copied and user.call is None and (self._training.from_start or user.site is None):
            return "cast"
        return "unregistered" if user.call is not None or self._training.from_start else None

    def _why_left_out(
        self, parameter: Tensor, known: KnownOptimizer, model: set[int], *, is_after_trained: bool
    ) -> Why:
        """Training only a head, or through a fixed critic, is often meant."""
        made = self._training.births.get(parameter)
        is_younger = made is not None and (known.made is None or made.order > known.made.order)
        has_lost_some = any(self._first_user.get(p) is None and id(p) not in model for p in known.live_parameters())
        if is_younger and (not known.held.isdisjoint(model) or (has_lost_some and is_after_trained)):
            return "late"
        if known.has_empty_group:
            return "empty group"
        if not (is_after_trained and self._training.from_start) or self._is_a_copy(model, known):
            return "left out"
        return "after the trained"

    def _is_a_copy(self, model: set[int], known: KnownOptimizer) -> bool:
        """As a target network is."""
        own = [p for p in self._context.names.parameters().values() if id(p) in model and p.dim() > 1]
        trained = known.live_parameters()
        return known.held.isdisjoint(model) and all(any(is_near_copy(p, q) for q in trained) for p in own[:2])

    def _why_only_now(self, parameter: Tensor, known: KnownOptimizer, why: Why) -> Why:
        """Of a weight that gets its first gradient after the optimizer has been stepping."""
        if not self._accounts.contributions[-1].reached & known.held:
            return "instead" if all(p.grad is None or not p.grad.any() for p in known.live_parameters()) else "left out"
        if self._freezing.frozen_at.get(parameter) is not None:
            return "unfrozen"
        return "left out" if why == "after the trained" else why

    def findings(self, earlier: Earlier) -> Iterator[FindingRecord]:
        explained = {(f.site.file, f.site.line) for f in earlier.problems("cut") if f.site is not None}
        groups: dict[Why, list[_Orphan]] = defaultdict(list)
        for orphan in self._orphans:
            parameter = orphan.parameter()
            is_trained = orphan.key in self._accounts.ever_updated or (
                parameter is not None and self._training.is_held(parameter)
            )
            is_explained = orphan.made_at is not None and (orphan.made_at.file, orphan.made_at.line) in explained
            if not (is_trained or is_explained or self._steps_copies(orphan.optimizer)):
                groups[orphan.why].append(orphan)
        return (_finding(why, orphans) for why, orphans in groups.items())

    def _steps_copies(self, known: KnownOptimizer) -> bool:
        """No backward reaches its parameters, and yet it has gradients to apply."""
        is_reached = any(self._first_user.get(parameter) is not None for parameter in known.live_parameters())
        return (
            not is_reached and self._accounts.empty_steps.get(known, 0) < known.steps and bool(self._accounts.ever_read)
        )


def is_near_copy(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.is_complex() or not all(map(_torch.is_ordinary, (first, second))):
        return False
    return torch.cosine_similarity(first.flatten().float(), second.flatten().to(first.device).float(), 0).item() > 0.9


def _finding(why: Why, orphans: list[_Orphan]) -> FindingRecord:
    severity, cause, mend = _WORDS[why]
    first, known = orphans[0], orphans[0].optimizer
    made, used = ("they are made at", first.made_at), ("they are used at", first.used_at)
    built, stepped = ("the optimizer is made at", known.made_at), ("it steps at", known.stepped_at)
    if why in ("late", "instead"):
        places = [built, made, stepped]
    elif why in ("unfrozen", "empty group", "after the trained", "left out"):
        places = [built, stepped]
    else:
        places = [made, used, built]
    names = list(dict.fromkeys(orphan.name for orphan in orphans))
    cause += " They get a gradient, but never learn."
    return wording.finding("unused", severity, first.name, places, cause, affects=wording.parameters(names), mend=mend)
