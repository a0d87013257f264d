"""What the trainers' callbacks share."""

import os
from collections.abc import Callable
from typing import Any, Literal, Protocol

from torch import nn

from gradtap._analysis.outliers import SPIKE
from gradtap._calls.selectors import Where
from gradtap._watch.watch import Watch, watch


class Progress(Protocol):
    """Lightning's trainer, or the state of the transformers one."""

    global_step: int


class Watching:
    def __init__(
        self,
        path: str | os.PathLike[str],
        where: Where = "**",
        *,
        every: int = 50,
        on_nonfinite: Literal["continue", "raise"] = "continue",
        log: Callable[..., object] | None = None,
        step: int | None = None,
        spike: float = SPIKE,
        replay: Literal["safe", "always", "never"] = "safe",
        split: Literal["samples", "terms"] | None = None,
        batch_dim: int = 0,
    ) -> None:
        self._path, self._where = path, where
        self._options: dict[str, Any] = {"every": every, "on_nonfinite": on_nonfinite, "log": log}
        self._options |= {"step": step, "spike": spike, "replay": replay, "split": split, "batch_dim": batch_dim}
        self._watch: Watch | None = None

    def _start(self, model: nn.Module, global_step: Callable[[], int]) -> None:
        self._stop(failed=True)
        self._watch = watch(model, self._path, self._where, **self._options)
        self._watch._steps.follow_clock(global_step)

    def _stop(self, *, failed: bool = False) -> None:
        running, self._watch = self._watch, None
        if running is not None:
            running._close(failed=failed)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_watch": None}
