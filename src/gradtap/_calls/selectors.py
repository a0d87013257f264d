"""`where`: which calls are meant."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from torch import nn

from gradtap import _torch
from gradtap._calls.names import Names
from gradtap._errors import GradtapError, add_note, listed, near
from gradtap._ops import spellings

_MOST_EXPLAINED = 3  # missed modules that get a reason of their own in a warning

# A name, glob or address; a module or its class; a predicate (name, module) -> bool; or a torch function.
OneSelector: TypeAlias = str | nn.Module | type[nn.Module] | Callable[..., object]
Where: TypeAlias = OneSelector | Collection[OneSelector]


def as_list(where: Where) -> list[object]:
    if isinstance(where, list | tuple | set | frozenset):
        return list(where)
    return [where]


@dataclasses.dataclass
class Term:
    """One selector out of a list."""

    text: str
    accepts: Callable[[str, Any], bool]  # asked about a module; for a function, about the module that runs it
    function: str | None = None
    index: int | None = None
    is_anywhere: bool = False  # a function, in whichever module it runs
    ran: bool = False


def _glob(pattern: Sequence[str], name: Sequence[str]) -> bool:
    if not pattern:
        return not name
    if pattern[0] == "**":
        return any(_glob(pattern[1:], name[skip:]) for skip in range(len(name) + 1))
    return bool(name) and fnmatch.fnmatchcase(name[0], pattern[0]) and _glob(pattern[1:], name[1:])


def _by_name(text: str, known: Collection[str]) -> Term:
    path, function, index = text, None, None
    if path not in known and (numbered := re.fullmatch(r"(.*)#(\d+)", path, re.DOTALL)):
        path, index = numbered[1], int(numbered[2])
    if path not in known and "/" in path:
        path, function = path.rsplit("/", 1)
    if path == "**":
        return Term(repr(text), lambda name, _: True, function, index)
    if path in known or not any(sign in path for sign in "*?["):
        return Term(repr(text), lambda name, _: name == path, function, index)
    segments = path.split(".")

    def accepts(name: str, module: object) -> bool:
        if not name:  # the root has no segments, but `split` would give one
            return _glob(segments, [])
        return _glob(segments, name.split("."))

    return Term(repr(text), accepts, function, index)


def _by_predicate(predicate: Callable[[str, nn.Module], bool]) -> Term:
    text = f"the predicate {getattr(predicate, '__name__', predicate)}"

    def accepts(name: str, module: nn.Module) -> bool:
        try:
            return bool(predicate(name, module))
        except Exception as error:
            add_note(error, f"gradtap called {text} as a selector, with (name, module) for {name!r}.")
            raise

    return Term(text, accepts)


def _term(where: object, known: Collection[str]) -> Term:
    if isinstance(where, str):
        return _by_name(where, known)
    if isinstance(where, nn.Module):
        target = _torch.unwrapped_module(where)
        return Term(f"the given {type(target).__name__}", lambda _, module: module is target)
    if isinstance(where, type) and issubclass(where, nn.Module):
        return Term(f"the class {where.__name__}", lambda _, module: isinstance(module, where))
    if callable(where) and spellings.is_torch_function(where):
        kind = spellings.spelling(where).kind
        return Term(f"the function {kind}", lambda name, module: True, kind, is_anywhere=True)
    if callable(where) and not isinstance(where, type):
        return _by_predicate(where)
    raise GradtapError(
        f"{where!r} is not a selector. Pass a name, a glob, an address, a module, a module class, "
        "a predicate (name, module) -> bool, a torch function, or a list of these."
    )


def selected_names(where: Where, modules: Mapping[str, nn.Module | None]) -> set[str]:
    """Of modules as wholes, and not their calls. A saved trace has their names alone."""
    found = set()
    for item in as_list(where):
        term = _term(item, modules)
        if term.function or term.index is not None:
            raise GradtapError(f"The selector {term.text} means a call, but only modules have parameters. Name one.")
        candidates = {name: module for name, module in modules.items() if isinstance(item, str) or module is not None}
        if not candidates:
            raise GradtapError(f"A saved trace holds no modules to try {term.text} on. Pass a name or a glob.")
        matched = {name for name, module in candidates.items() if term.accepts(name, module)}
        if not matched:
            offer = near(item.strip("*."), modules) if isinstance(item, str) else ""
            raise GradtapError(f"The selector {term.text} matches no module of the model. {offer}".strip())
        found |= matched
    return found


class Selector:
    def __init__(self, where: Where, names: Names) -> None:
        self.everything = isinstance(where, str) and where == "**"
        self._names = names
        items = as_list(where)
        if not items:
            raise GradtapError("The list of selectors is empty. Pass at least one, or '**' for every module.")
        known = {name for name, _ in names.aliases}
        self.terms = [_term(item, known) for item in items]
        self.functions = {term.function for term in self.terms if term.function}
        # Whether it can mean something that is not one of the given modules.
        fixed = [isinstance(item, nn.Module) or (isinstance(item, str) and not item.startswith("*")) for item in items]
        self.open_ended = names.open_ended or bool(self.functions) or not all(fixed)
        self._matches: dict[int, list[Term]] = {id(module): [] for _, module in names.aliases}
        for item, term in zip(items, self.terms, strict=True):
            matched = {id(module) for name, module in names.aliases if term.accepts(name, module)}
            for key in matched:
                self._matches[key].append(term)
            if not matched and not names.open_ended:
                raise GradtapError(f"The selector {term.text} matches no module of the model. {self._offer(item)}")

    def _offer(self, item: object) -> str:
        if isinstance(item, str):
            return near(item.strip("*."), (name for name, _ in self._names.aliases))
        classes = sorted({type(module).__name__ for _, module in self._names.aliases})
        return f"It has modules of the classes {listed(classes, 12)}; for a function such as F.relu, pass the function."

    def terms_for(self, name: str, module: nn.Module | None, function: str | None = None) -> list[Term]:
        """The terms that can select a call of `module`, or of `function` inside it."""
        terms = self._matches.get(id(module))
        if terms is None:
            terms = [term for term in self.terms if term.function == function and term.accepts(name, module)]
        return [term for term in terms if term.function == function]

    def selects(self, name: str, module: nn.Module | None, index: int, function: str | None = None) -> bool:
        """Whether the `index`-th call of `module`, or of `function` inside it, is meant."""
        selected = False
        for term in self.terms_for(name, module, function):
            if term.index is None or term.index == index:
                term.ran = selected = True
        return selected

    def complaints(self, bypassed: dict[str, str], fused: Collection[str], can_open: Collection[str] = ()) -> list[str]:
        """What was selected and never ran. `bypassed` has the modules that did work with no call, and how."""
        found = []
        skipped = [(name, module) for name, module in self._names.modules() if name in bypassed]
        for term in self.terms:
            if term.function:
                hiding = [kind for kind in fused if term.function in spellings.HIDDEN_IN.get(kind, ())]
                reasons = [f"{term.function} also ran inside {kind}, where it can't be reached." for kind in hiding]
                reasons = [f"{reason} Select that function instead." for reason in reasons]
                if any(kind in can_open for kind in hiding):
                    reasons.append("Or pass inside=True, which opens attention and the recurrent layers.")
            else:
                missed = [name for name, module in skipped if term in self.terms_for(name, module)]
                reasons = [f"{name!r} never ran as a module: {bypassed[name]}" for name in missed[:_MOST_EXPLAINED]]
                if len(missed) > _MOST_EXPLAINED:
                    reasons.append(f"The same holds for {listed(missed[_MOST_EXPLAINED:])}.")
            if reasons:
                found.append(f"The selector {term.text} missed something. {' '.join(reasons)}")
            elif not term.ran:
                found.append(f"The selector {term.text} matched nothing that ran. {self._why_idle(term)}")
        return found

    def _why_idle(self, term: Term) -> str:
        if term.function:
            return "The function was not called on a tensor, or only inside a fused op or a scripted module."
        if term.index is not None:
            return f"Calls count from 0, and there was no call #{term.index}."
        if self._names.open_ended:
            return near(term.text.strip("'*."), (name for name, _ in self._names.modules()))
        return (
            "A module is seen when it is called as module(x): not through module.forward(x), not when its "
            "parent uses its parameters directly, and never if it is only a container such as ModuleList."
        )
