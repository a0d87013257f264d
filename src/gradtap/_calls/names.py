"""Gives modules and parameters the names that users know them by."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from gradtap import _torch
from gradtap._errors import GradtapError

Model = nn.Module | Mapping[str, nn.Module] | None


def join(prefix: str, name: str) -> str:
    if prefix and name:
        return f"{prefix}.{name}"
    return prefix or name


def walk(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules()` without wrappers and their prefixes. A shared module comes under each of its names."""
    pending, opened = [(prefix, root)], set()
    while pending:
        name, module = pending.pop()
        module = _torch.unwrapped_module(module)
        yield name, module
        if id(module) not in opened and (children := _torch.children(module)):
            opened.add(id(module))
            pending += [(join(name, key), child) for key, child in reversed(children.items())]


def _roots(model: Model) -> dict[str, nn.Module]:
    if model is None:
        return {}
    if isinstance(model, nn.Module):
        return {"": model}
    if isinstance(model, Mapping) and model and all(isinstance(module, nn.Module) for module in model.values()):
        return {str(key): module for key, module in model.items()}
    got = f"a {type(model).__name__}"
    if isinstance(model, type):
        got = f"the class {model.__name__}"
    raise GradtapError(
        f"The model must be an nn.Module, a dict of them such as {{'G': G, 'D': D}}, or None; got {got}. "
        "With None, the outermost modules that run are followed."
    )


class Names:
    """The modules that are followed. Those met only while running are held weakly."""

    def __init__(self, model: Model) -> None:
        self._given = _roots(model)
        self.open_ended = model is None
        self.aliases: list[tuple[str, nn.Module]] = []  # every name of every given module
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._roots: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary(self._given)
        self._classes: Counter[str] = Counter()
        for prefix, root in self._given.items():
            self.aliases.extend(walk(root, prefix))
        for name, module in self.aliases:
            self._names.setdefault(module, name)
        self._members = set(map(weakref.ref, self._names))  # of the roots, when they were last walked

    def refresh(self) -> None:
        """Name the modules that were attached since, and forget those that were replaced or taken out."""
        before, self._members = self._members, set()
        for prefix, root in self.roots().items():
            for name, module in walk(root, prefix):
                self._members.add(reference := weakref.ref(module))
                if reference not in before:
                    self._names.setdefault(module, name)
        for reference in before - self._members:
            if (gone := reference()) is not None:
                self._names.pop(gone, None)

    def get(self, module: nn.Module) -> str | None:
        return self._names.get(module)

    def of(self, module: nn.Module, *, inside: bool) -> str | None:
        """The name of a module that starts to run, `inside` a followed call or not; None if it is not followed."""
        name = self._names.get(module)
        if name is not None or not (inside or self.open_ended) or _torch.wrapped(module) is not None:
            return name
        name = getattr(module, "original_name", type(module).__name__)
        if not inside and next(module.parameters(), None) is not None:
            # Two models of one class must not share their parameters' names.
            self._classes[name] += 1
            if self._classes[name] > 1:
                name = f"{name}_{self._classes[name]}"
            self._roots[name] = module
        for path, member in walk(module, name):
            self._names.setdefault(member, path)
        return name

    def roots(self) -> dict[str, nn.Module]:
        return dict(self._roots)

    def modules(self) -> list[tuple[str, nn.Module]]:
        return [(name, module) for module, name in self._names.items()]

    def unnamed_parameters(self) -> list[Tensor]:
        """Quicker than `parameters`. A shared one comes more than once."""
        owned = [parameter for module in self._names for parameter in _torch.own_tensors(module)[0].values()]
        return [parameter for parameter in owned if parameter is not None]

    def parameters(self) -> dict[str, Tensor]:
        """Each parameter once, under its first name."""
        found: dict[str, Tensor] = {}
        seen = set()
        for path, module in self.modules():
            for key, parameter in _torch.own_parameters(module).items():
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    name, repeat = join(path, key), 0
                    while name in found:  # modules made inside a forward share their class's name
                        repeat += 1
                        name = join(f"{path}#{repeat}", key)
                    found[name] = parameter
        return found
