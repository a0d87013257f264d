"""`watch` and its handle."""

import atexit
import numbers
import os
import sys
from typing import TYPE_CHECKING, Literal

from gradtap._analysis.outliers import SPIKE
from gradtap._calls.names import Model
from gradtap._calls.selectors import Where
from gradtap._calls.session import Session
from gradtap._errors import GradtapError, warn

if TYPE_CHECKING:
    from gradtap._watch.logger import Log
    from gradtap._watch.steps import Steps

WATCHING: list["Steps"] = []


def _stop_in_child() -> None:
    for steps in WATCHING:  # a data loader's worker inherits the hooks and the open file
        steps.paused = True
        steps.sampling.stop()
        steps.writer.close()  # else its lock would outlive the parent


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


def watch(
    model: Model,
    path: str | os.PathLike[str],
    where: Where = "**",
    *,
    every: int = 50,
    on_nonfinite: Literal["continue", "raise"] = "continue",
    log: "Log | None" = None,
    step: int | None = None,
    spike: float = SPIKE,
    replay: Literal["safe", "always", "never"] = "safe",
    split: Literal["samples", "terms"] | None = None,
    batch_dim: int = 0,
) -> "Watch":
    """Record a training run in a folder, until the watch is closed.

        with gradtap.watch(model, "runs/a"):
            train(model)
        print(gradtap.load("runs/a"))

    Every step records its loss, its learning rates and its gradient's norm. A step whose gradient is not finite, or
    spikes, is replayed under a trace before it is applied, to find the line. The first two steps get every check of
    a trace, and the loop is checked throughout. The training itself is unchanged.

    Args:
        model: A module; a dict of modules, whose keys prefix the names; or None for the outermost modules that run.
        path: The folder. A run that is in it already is continued. With many processes, pass the same on every rank.
        where: The modules to record, selected as for `trace`. Every parameter is recorded in any case.
        every: Steps 0, `every`, ... are sampled: they record each module's activations and gradients, and each
            parameter's gradient and update.
        on_nonfinite: "continue" logs the finding of a NaN or inf gradient and goes on. "raise" raises it as a
            `GradtapError` before the optimizer applies the step.
        log: A function such as `wandb.log`, called as `log(dict, step=step)` with each sampled step's norms.
        step: The number of the first step, for a loop that resumes. What earlier attempts wrote from there on stays
            on disk, and is left out of rows and findings.
        spike: How many times the recent median a gradient's norm must be to count as a spike.
        replay: "safe" runs a forward again only where that can't affect a healthy run: in a forked process on a CPU,
            and elsewhere once a NaN is about to be applied or raised. "always" accepts the risk, and "never" keeps
            nothing for it.
        split: On sampled steps, "terms" records the norm of each summand of the loss and their cosines, and "samples"
            the gradient noise scale.
        batch_dim: The axis of the model's first tensor that numbers the samples.

    Returns:
        A `Watch` that is recording already. `close()` ends it, and so does the end of a `with` block.
    """
    from gradtap._split.splitter import SplitOptions
    from gradtap._watch.steps import Steps, WatchOptions

    if not isinstance(path, str | os.PathLike):
        raise GradtapError(f"path must name a folder for the run, as in watch(model, 'runs/a'); got {path!r}.")
    if type(every) is not int or every < 1:
        raise GradtapError(f"every must be a whole number of steps, 1 or more, not {every!r}.")
    if on_nonfinite not in ("continue", "raise"):
        raise GradtapError(f"on_nonfinite must be 'continue' or 'raise', not {on_nonfinite!r}.")
    if log is not None and not callable(log):
        raise GradtapError(f"log must be a function such as wandb.log, not a {type(log).__name__}.")
    if step is not None and (isinstance(step, bool) or not isinstance(step, numbers.Integral) or step < 0):
        raise GradtapError(f"step must be the number of the first step, 0 or more, as in a checkpoint; got {step!r}.")
    if isinstance(spike, bool) or not isinstance(spike, int | float) or not spike > 1:
        raise GradtapError(f"spike must be a factor above 1, such as 10, or math.inf for no spikes; got {spike!r}.")
    if replay not in ("safe", "always", "never"):
        raise GradtapError(f"replay must be 'safe', 'always' or 'never', not {replay!r}.")
    first, splitting = None if step is None else int(step), SplitOptions.of(split, batch_dim)
    options = WatchOptions(every, on_nonfinite == "raise", log, first, spike, replay, splitting, batch_dim)
    return Watch(Steps(model, where, path, options))


class Watch(Session):
    """The handle that `watch` returns. It records until `close()`, the end of a `with` block, or Python's exit.

        handle = gradtap.watch(model, "runs/a")
        train(model)
        handle.close()

    It holds no results. Read them with `gradtap.load("runs/a")`, also while the watch is open.
    """

    __module__ = "gradtap"

    def __init__(self, steps: "Steps") -> None:
        self._open: Steps | None = steps
        self._folder = steps.writer.folder
        self._earlier_error = getattr(sys, "last_value", None)
        steps.attach()
        WATCHING.append(steps)
        atexit.register(self._at_exit, os.getpid())

    @property
    def _steps(self) -> "Steps":
        assert self._open is not None, "the watch is closed"
        return self._open

    def __repr__(self) -> str:
        state = "closed" if self._open is None else "open"
        return f"<Watch into {self._folder}: {state}>"

    def _at_exit(self, pid: int) -> None:
        if pid == os.getpid():
            if getattr(sys, "last_value", None) is not self._earlier_error:  # Python has printed a traceback
                self._note_failure(sys.last_value)
            self._close(failed=True)

    def _note_failure(self, error: BaseException | None) -> None:
        if self._open is not None:
            self._open.diagnosing.diagnosis.note_failure(error)

    def _close(self, *, failed: bool) -> None:
        steps, self._open = self._open, None
        if steps is None:
            return
        atexit.unregister(self._at_exit)
        WATCHING.remove(steps)
        steps.close()
        if not (failed or steps.count or steps.failed):
            warn(
                "The watch saw no step, so it recorded nothing. Train inside it, and check that it is this model "
                "that runs, not a copy."
            )
