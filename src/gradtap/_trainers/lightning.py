"""The callback for Lightning, under either of its package names."""

import sys
from typing import Any

from gradtap._trainers.base import Watching

Callback: Any
if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    Callback = sys.modules["pytorch_lightning"].Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class LightningCallback(Watching, Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[LightningCallback("runs/a")])`. It takes the arguments of `watch`, less the model."""

    __module__ = "gradtap.extras"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(pl_module, lambda: trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(failed=True)
