"""Hands each sampled step's norms to the user's `log` function."""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from gradtap._analysis import run_split
from gradtap._errors import warn
from gradtap._store.lines import SampleLine, StepLine
from gradtap._words import count

Log = Callable[..., object]
_UNSAFE = re.compile(r"[^\w\-./ ]|(?<![\w\-])[./]|[./]$", re.ASCII)  # in the name of an MLflow metric
_STEP = "gradtap/step"
_MOST_WAITING = 1000  # sampled steps, for `wandb.init`


class Logger:
    def __init__(self, log: Log) -> None:
        self._log = _Wandb(log) if _is_wandbs(log) else log
        self._last_step = 0
        self._has_failed = False
        self._noise: dict[int | None, run_split.SmoothedNoise] = defaultdict(run_split.SmoothedNoise)

    def send(self, step: StepLine, sample: SampleLine) -> None:
        # Loggers drop a step that goes back, as a slower optimizer's would.
        self._last_step = max(self._last_step, step.step)
        split = None if sample.split is None else run_split.StepSplit.of(sample.split)
        if split is not None:
            split.noise_scale = self._noise[step.optimizer].add(split)
        self._safely(self._log, _metrics(step, sample, split), step=self._last_step)

    def close(self) -> None:
        if isinstance(self._log, _Wandb):
            self._safely(self._log.close)

    def _safely(self, job: Log, *args: object, **kwargs: object) -> None:
        try:
            job(*args, **kwargs)
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                warn(f"The log function of gradtap.watch raised {type(error).__name__}: {error}. Training goes on.")


def _is_wandbs(log: Log) -> bool:
    """`wandb.log`, which is another function before and after `wandb.init`, or the method of a run."""
    is_log = getattr(log, "__name__", "").rpartition(".")[2] == "log"
    return is_log and (getattr(log, "__module__", None) or "").partition(".")[0] == "wandb"


class _Wandb:
    """Its runs drop what comes with a step below their own, which the loop's logging moves, and the rows of one merge.

    So a sample goes into the first row that can still take it, and has its own step as the metric for the x axis.
    """

    def __init__(self, log: Log) -> None:
        self._run: Any = getattr(log, "__self__", None)
        self._follows = self._run is None or self._run is sys.modules["wandb"].run  # whichever run is on
        self._waiting: deque[tuple[dict[str, float], int]] = deque(maxlen=_MOST_WAITING)
        self._row = -1  # the last that was written to
        self._in_row: set[str] = set()
        self._has_axis = False

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        self._waiting.append((metrics, step))
        self._flush()

    def close(self) -> None:
        self._flush()
        if self._waiting:
            raise LookupError(f"no wandb run was on, so {count(len(self._waiting), 'sampled step')} did not reach it")

    def _flush(self) -> None:
        run = sys.modules["wandb"].run if self._follows else self._run
        if run is not self._run:
            self._run, self._row, self._in_row, self._has_axis = run, -1, set(), False
        while self._waiting and run is not None:
            if not self._has_axis:
                run.define_metric("gradtap/*", step_metric=_STEP, step_sync=False)
                self._has_axis = True
            metrics, step = self._waiting.popleft()
            row = max(step, run.step, self._row + (not self._in_row.isdisjoint(metrics)))
            self._in_row = self._in_row | set(metrics) if row == self._row else set(metrics)
            self._row = row
            run.log({**metrics, _STEP: step}, step=row)


def _metrics(step: StepLine, sample: SampleLine, split: run_split.StepSplit | None) -> dict[str, float]:
    """Flat names and plain floats, as `wandb.log` and `mlflow.log_metrics` take them."""
    prefix = f"gradtap/optimizer{step.optimizer}" if step.optimizer else "gradtap"
    found = {f"{prefix}/total_grad": step.grad_norm, f"{prefix}/loss": step.loss}
    found[f"{prefix}/applied_grad"] = None if step.clip else step.applied_norm
    found |= {f"{prefix}/lr/{group}": rate for group, rate in enumerate(step.lr)}
    for name, kind, key, norm in zip(sample.name, sample.kind, sample.key, sample.norm, strict=True):
        entry = f"/{key}" if kind in ("activation", "grad_output", "grad_input") and key != "output" else ""
        metric = _UNSAFE.sub("_", f"{prefix}/{kind}/{name[-180:] or 'model'}{entry[:40]}")
        while metric in found:
            metric += "_"
        found[metric] = norm
    for kind, name, other, value in run_split.numbers(split) if split else ():
        found[_UNSAFE.sub("_", "/".join(filter(None, [prefix, kind, name[-100:], other[-100:]])))] = value
    return {metric: float(value) for metric, value in found.items() if value is not None}
