"""One call of a torch function, as the tables and observers see it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradtap._ops.spellings import Spelling
from gradtap._records import Site

_SEQUENCES = (list, tuple)


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among a torch function's arguments, in order."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES) and value:
            # A long list of numbers, as for torch.tensor, is data and not worth a search.
            if len(value) < 64 or isinstance(value[0], Tensor | list | tuple):
                found.extend(flatten(tuple(value), {}))
    return found


@dataclass(eq=False, slots=True)
class OpEvent:
    function: Any
    spelled: Spelling
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_mode: bool
    inputs: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # of the inputs, before the op
    slots: list[Any] = field(default_factory=list)  # of the inputs, in grad mode
    facts: dict[str, float] = field(default_factory=dict)
    result: Any = None
    outputs: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    call: int | None = None
    op: int | None = None  # if it added to the graph
    site: Site | None = None

    @property
    def kind(self) -> str:
        return self.spelled.kind

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)
