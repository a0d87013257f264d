"""Tells a watch what pipeline schedules, DeepSpeed and trainers do, by wrapping one or two methods of each."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradtap import _torch
from gradtap._calls.session import muted
from gradtap._watch.readout import Update

if TYPE_CHECKING:
    from gradtap._watch.steps import Steps

_SWAPPED = "DeepSpeed keeps the optimizer's state on disk, so the gradients' norms and the parameters have no rows."


def _rehearse(infer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A stage first learns its shapes, from a forward and backward on uninitialised tensors."""
    with muted:
        return infer(*args, **kwargs)


class Libraries:
    def __init__(self, steps: "Steps", *, follows_trainers: bool) -> None:
        """With `follows_trainers`, steps are numbered as by a trainer that starts later."""
        self._steps = steps
        self._wrappers: dict[str, Callable[..., Any]] = {
            "stage_forward": self._stage_forward,
            "stage_scale": self._stage_scale,
            "stage_rehearsal": _rehearse,
            "engine_forward": self._engine_forward,
            "engine_step": self._engine_step,
        }
        if follows_trainers:
            self._wrappers |= {"trainer_begin": self._trainer_begin, "strategy_begin": self._strategy_begin}
        self.has_scaler = False  # DeepSpeed's, of which a trace knows only inside `engine.backward`
        self._wrapped: set[tuple[type, str]] = set()
        self._stack = contextlib.ExitStack()

    def wrap_loaded(self) -> None:
        """Call it again at each new optimizer: a library is loaded by then, and has yet to train."""
        for key, wrapper in self._wrappers.items():
            for place in set(_torch.loaded_methods(key)) - self._wrapped:
                self._wrapped.add(place)
                self._stack.enter_context(_torch.wrapping_method(*place, wrapper))

    def close(self) -> None:
        self._stack.close()

    def _is_watched(self, module: Any) -> bool:
        names = self._steps.names
        return not self._steps.paused and (names.open_ended or names.get(_torch.unwrapped_module(module)) is not None)

    def _stage_forward(self, forward: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_watched(stage.submod):
            self._steps.stage = (stage.group_rank, stage.group_size)
        return forward(stage, *args, **kwargs)

    def _stage_scale(self, scale: Callable[..., None], stage: Any, grad_scale_factor: int) -> None:
        scale(stage, grad_scale_factor)
        if self._is_watched(stage.submod):
            self._steps.safely(self._steps.gradients_divided, grad_scale_factor)

    def _engine_forward(self, forward: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_watched(engine) and (optimizer := _torch.engine_optimizer(engine)) is not None:
            self._steps.safely(self._steps.tracks.of_engine, optimizer)
            self._steps.notices_clears = False
            self.has_scaler = self._steps.safely(_torch.engine_loss_scale, engine) is not None
        return forward(engine, *args, **kwargs)

    def _engine_step(self, step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        """The engine steps its optimizer once for each group or not at all, and only after clipping."""
        steps, optimizer = self._steps, _torch.engine_optimizer(engine)
        if optimizer is None or not self._is_watched(engine):
            return step(engine, *args, **kwargs)
        if _torch.engine_swaps(engine):
            steps.leave_out(_SWAPPED)
        scale = steps.safely(_torch.engine_loss_scale, engine)
        steps.safely(steps.begin_update, steps.tracks.of_engine(optimizer), Update(optimizer, scale, engine=engine))
        with steps.pausing():
            result = step(engine, *args, **kwargs)
        steps.safely(steps.end_update, bool(getattr(engine.optimizer, "overflow", False)))
        return result

    def _trainer_begin(self, begin: Callable[..., Any], handler: Any, args: object, state: Any, control: object) -> Any:
        self._steps.follow_clock(lambda: state.global_step)
        return begin(handler, args, state, control)

    def _strategy_begin(self, begin: Callable[..., Any], strategy: Any) -> Any:
        trainer = strategy.lightning_module.trainer
        self._steps.follow_clock(lambda: trainer.global_step)
        return begin(strategy)
