"""The `Call` that traces, hooks and custom backwards all speak of."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from gradtap._errors import GradtapError, listed

Grads = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Replaced:
    """One gradient that a hook replaced. The tensors are None where the trace kept none."""

    side: str
    key: str
    hook: str
    file: str | None
    line: int | None
    before: Tensor | None
    after: Tensor | None
    norm_before: float | None
    norm_after: float | None


class Call:
    """One run of one module, or of one selected torch function.

    The plurals are ordered dicts over the floating and complex tensors. A singular is the one entry that requires
    a gradient. A gradient is `None` only if none reached it; what was not kept or not computed raises.
    """

    __module__ = "gradtap"

    name: str
    address: str
    module: nn.Module | None
    function: Callable[..., Any] | None

    @property
    def grad_outputs(self) -> Grads:
        """What reaches each output from the code after the call."""
        raise NotImplementedError

    @property
    def grad_inputs(self) -> Grads:
        """The share of each input's gradient that flows through this call."""
        raise NotImplementedError

    @property
    def grad_params(self) -> Grads:
        """This call's share of the gradient of each of the module's own parameters."""
        raise NotImplementedError

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The inputs as they were at the call, whatever overwrote them later."""
        raise NotImplementedError

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        raise NotImplementedError

    @property
    def arguments(self) -> Mapping[str, Any]:
        """All arguments by name, also those that are not floating tensors."""
        raise NotImplementedError

    @property
    def loss_scale(self) -> float:
        """`GradScaler`'s factor, which the call's tensors still carry; else 1."""
        raise NotImplementedError

    @property
    def replaced(self) -> list[Replaced]:
        """In a trace: what hooks replaced here, and from what."""
        raise GradtapError("`replaced` is a trace's record. Put gradtap.trace around the hooked code to read it.")

    def vjp(self, grad: Any = None) -> dict[str, Tensor | None]:
        """In hooks and custom backwards: the ordinary backward for `grad`, by input and parameter name."""
        raise GradtapError("vjp() needs the call's live values, so it works only in a hook or a custom backward.")

    @property
    def grad_output(self) -> Tensor | None:
        key = self._the_one("output", "grad_output")
        return None if key is None else self.grad_outputs[key]

    @property
    def grad_input(self) -> Tensor | None:
        key = self._the_one("input", "grad_input")
        return None if key is None else self.grad_inputs[key]

    @property
    def input(self) -> Tensor:
        return self.inputs[self._the_one("input", "input") or self._has_none("input")]

    @property
    def output(self) -> Tensor:
        return self.outputs[self._the_one("output", "output") or self._has_none("output")]

    def _keys(self, side: Literal["input", "output"]) -> tuple[list[str], list[str]]:
        """One key for each distinct tensor that requires a gradient, and all keys."""
        raise NotImplementedError

    def _the_one(self, side: Literal["input", "output"], what: str) -> str | None:
        needing, keys = self._keys(side)
        if len(needing) > 1:
            raise GradtapError(
                f"`{what}` of {self.address!r} is ambiguous: {listed(needing, 12)} all require a gradient. "
                f"Pick one by name, as in {what}s[{needing[0]!r}]."
            )
        return needing[0] if needing else keys[0] if keys else None

    def _has_none(self, side: str) -> str:
        raise GradtapError(f"{self.address!r} has no floating {side}. Token ids and masks are in `arguments`.")


class PartlyKnown(Mapping[str, Tensor | None]):
    """Gradients of which some can't be known. Reading one of those raises; the rest read as usual."""

    def __init__(self, known: dict[str, Tensor | None], errors: dict[str, str]) -> None:
        self._known = known
        self._errors = errors

    def __getitem__(self, key: str) -> Tensor | None:
        if key in self._errors:
            raise GradtapError(self._errors[key])
        return self._known[key]

    def __contains__(self, key: object) -> bool:
        return key in self._known

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def __repr__(self) -> str:
        items = (
            f"{key!r}: {'<unknown>' if key in self._errors else repr(value)}" for key, value in self._known.items()
        )
        return f"{{{', '.join(items)}}}"
