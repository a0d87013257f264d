"""What `attribute` returns."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from gradtap._attribution import pictures
from gradtap._errors import GradtapError, listed


@dataclasses.dataclass(eq=False, repr=False)
class Attribution:
    """For each sample, `values.sum() + absorbed + residual` is the target (for DeepLIFT, its change)."""

    values: Any  # shaped as the inputs, or as the layer's output; None for a tensor that nothing reached
    absorbed: Tensor | None
    residual: Tensor | None
    uncovered: list[str]
    _title: str  # the method, and the layer if there is one
    _over_inputs: list[tuple[Tensor, Tensor | None]]

    def __repr__(self) -> str:
        parts = [self._title]
        for name, amounts in (("absorbed", self.absorbed), ("residual", self.residual)):
            if amounts is not None:
                parts.append(f"{name} [{listed([f'{amount:.3g}' for amount in amounts.tolist()], 4, quote=False)}]")
        if self.uncovered:
            parts.append(f"uncovered {listed(self.uncovered, 3)}")
        return f"<Attribution: {', '.join(parts)}>"

    def _drawn(self) -> list[tuple[Tensor, Tensor]]:
        return [(x, value) for x, value in self._over_inputs if value is not None and pictures.can_draw(x)]

    def _repr_html_(self) -> str | None:
        return pictures.fragment(repr(self), self._drawn(), None) if self._drawn() else None

    def save(self, path: str | os.PathLike[str], *, tokens: Any = None) -> pictures.Saved:
        """Write heat maps to a `.png`, or those or coloured tokens to an `.html`. A notebook shows what is returned.

        `tokens` is a tokenizer, or each sample's strings, to show in place of ids.
        """
        file, drawn = Path(path), self._drawn()
        if not drawn:
            raise GradtapError(
                "Only images (samples, channels, height, width) and tokens or features (samples, length) can be "
                "drawn. Plot .values yourself."
            )
        images = [(x, value) for x, value in drawn if x.ndim == 4]
        if file.suffix.lower() not in (".html", ".htm", *[".png"] * (len(images) == 1)):
            raise GradtapError(f"Can't draw this to {file.name!r}. Pass a path in .html, or for one image input .png.")
        body = pictures.fragment(repr(self), drawn, tokens)
        if file.suffix.lower() == ".png":
            file.write_bytes(pictures.heat_maps(*images[0]))
        else:
            file.write_text(pictures.page(body), encoding="utf-8")
        return pictures.Saved(str(file), body)
