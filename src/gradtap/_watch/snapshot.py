"""The Python state that a forward may change: modules' attributes, objects among its arguments, and generators."""

import collections
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

_TORCHS_OWN = frozenset(vars(nn.Module()))
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, Tensor, nn.Parameter})
# Their objects are the machinery around a model, which other threads may be changing.
_LEFT_ALONE = frozenset(
    """torch lightning pytorch_lightning lightning_fabric accelerate wandb tqdm logging threading queue multiprocessing
    concurrent asyncio builtins""".split()  # noqa: SIM905
)
_DEPTH, _LONGEST = 5, 10_000


class Snapshot:
    """It keeps references, and restores in place, so nothing of the user's is copied or finalised."""

    def __init__(self, modules: Iterable[nn.Module], arguments: Any, *, deep: bool) -> None:
        """Without `deep`, which is too slow for every step, only what each attribute is bound to is kept."""
        self._contents: list[tuple[Any, Any]] = [(table, table.copy()) for table in map(vars, modules)]
        self._generators: list[tuple[Callable[[Any], Any], Any]] = []
        self._seen: set[int] = set()
        for table, _ in list(self._contents) if deep else ():
            self._visit([value for key, value in table.items() if key not in _TORCHS_OWN], _DEPTH)
        self._visit([arguments], _DEPTH + 2)

    def _visit(self, values: Iterable[Any], depth: int) -> None:
        for value in values if depth else ():
            if type(value) in _ATOMS or id(value) in self._seen or self._keeps_generator(value):
                continue
            self._seen.add(id(value))
            if isinstance(value, list | dict | set | collections.deque | tuple):
                if len(value) <= _LONGEST:
                    content = dict(value.items()) if isinstance(value, dict) else list(value)
                    self._contents += [] if isinstance(value, tuple) else [(value, content)]
                    self._visit(content.values() if isinstance(content, dict) else content, depth - 1)
            elif type(table := getattr(value, "__dict__", None)) is dict and not isinstance(value, nn.Module | Tensor):
                if type(value).__module__.partition(".")[0] not in _LEFT_ALONE:
                    self._visit([table], depth)

    def _keeps_generator(self, value: Any) -> bool:
        if isinstance(value, torch.Generator | numpy.random.RandomState):
            self._generators.append((value.set_state, value.get_state()))
        elif type(value) is random.Random:
            self._generators.append((value.setstate, value.getstate()))
        elif isinstance(value, numpy.random.Generator):
            bits = value.bit_generator
            self._generators.append((lambda state: setattr(bits, "state", state), bits.state))
        else:
            return False
        return True

    def restore(self, change: Callable[[Tensor], Tensor] | None = None) -> None:
        """`change` is applied to each plain tensor."""

        def changed(value: Any) -> Any:
            if change is not None and type(value) is tuple:
                return tuple(map(changed, value))
            return change(value) if change is not None and type(value) is Tensor else value

        for container, content in self._contents:
            if isinstance(content, dict):
                base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
                for key in container.keys() - content.keys():
                    base.__delitem__(container, key)
                for key, value in content.items():
                    base.__setitem__(container, key, changed(value))
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(map(changed, content))
        for restore, state in self._generators:
            restore(state)
