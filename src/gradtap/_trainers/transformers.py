"""The callback for the transformers `Trainer`."""

from typing import Any

import transformers

from gradtap._trainers.base import Progress, Watching


class TrainerCallback(Watching, transformers.TrainerCallback):
    """A callback for the transformers `Trainer` that runs `gradtap.watch` on the model while it trains.

        trainer = transformers.Trainer(model, args, callbacks=[gradtap.extras.TrainerCallback("runs/a")])
        trainer.train()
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

    def on_train_begin(self, args: object, state: Progress, control: object, **kwargs: Any) -> None:
        """Open the watch."""
        self._start(kwargs["model"], lambda: state.global_step)

    def on_train_end(self, args: object, state: Progress, control: object, **kwargs: Any) -> None:
        """Close the watch."""
        self._stop()
