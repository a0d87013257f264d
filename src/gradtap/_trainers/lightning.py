"""The callback for Lightning, under either of its package names."""

import sys
from typing import Any

from torch import nn

from gradtap._trainers.base import Progress, Watching

Callback: Any
if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    Callback = sys.modules["pytorch_lightning"].Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class LightningCallback(Watching, Callback):  # type: ignore[misc]
    """A Lightning callback that runs `gradtap.watch` on the module while it trains.

        trainer = lightning.Trainer(callbacks=[gradtap.extras.LightningCallback("runs/a")])
        trainer.fit(module, loader)
        print(gradtap.load("runs/a"))

    Args:
        path: The folder for the run.
        where: The modules to record, as a selector. By default, all.
        every: Steps 0, `every`, ... are recorded in full. They are numbered by the trainer's `global_step`.
        on_nonfinite: "raise" stops training at the first non-finite gradient; "continue" only reports it.
        log: A function that is called as `log(metrics, step=)` for each of those steps, such as `wandb.log`.
        step: The number of the first step, if it is to be another than the trainer's.
        spike: How many times the recent median a gradient's norm must be to count as a spike.
        replay: "safe", "always" or "never", as for `gradtap.watch`.
        split: "terms" or "samples" divides the gradient on sampled steps.
        batch_dim: The axis of the model's first tensor that numbers the samples.
    """

    __module__ = "gradtap.extras"

    def on_train_start(self, trainer: Progress, pl_module: nn.Module) -> None:
        """Open the watch."""
        self._start(pl_module, lambda: trainer.global_step)

    def on_train_end(self, trainer: Progress, pl_module: nn.Module) -> None:
        """Close the watch."""
        self._stop()

    def on_exception(self, trainer: Progress, pl_module: nn.Module, exception: BaseException) -> None:
        """Close the watch, so that the run so far can be read."""
        self._stop(failed=True)
