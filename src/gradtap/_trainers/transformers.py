"""The callback for the transformers `Trainer`."""

from typing import Any

import transformers

from gradtap._trainers.base import Watching


class TrainerCallback(Watching, transformers.TrainerCallback):
    """`Trainer(..., callbacks=[TrainerCallback("runs/a")])`. It takes the arguments of `watch`, less the model."""

    __module__ = "gradtap.extras"

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start(kwargs["model"], lambda: state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
