"""`Split`: a pass's gradient by sample or by term."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradtap._analysis import split as analysis
from gradtap._calls import selectors
from gradtap._calls.names import Names
from gradtap._calls.selectors import Where
from gradtap._errors import GradtapError, listed
from gradtap._records import SplitRecord, TraceRecord

if TYPE_CHECKING:
    from rich.text import Text

    from gradtap._output.terminal import Lines


class Split:
    """The parameters' gradient in one pass, divided into parts that sum to it. Print it for a table.

        with gradtap.trace(model, split="samples") as t:
            criterion(model(x), y).backward()
        t.split.shares().argmax()  # the sample that drives this step

    A term is a summand of the loss, with its weight. A sample's part is what flows back through its entries where the
    loss sums over the batch. All numbers are in true units, and the tensors are float64, on the CPU.

    Where a method takes `where`, that selects modules as for `trace`, and each of their parameters counts once.
    """

    __module__ = "gradtap"

    def __init__(self, record: SplitRecord, modules: dict[str, nn.Module | None]) -> None:
        self._record, self._modules = record, modules

    @property
    def parts(self) -> list[Any]:
        """A list of the terms' names, or of the samples' numbers. What belongs to no sample is a last part, "rest"."""
        return analysis.part_names(self._record)

    def norms(self, where: Where = "**") -> Tensor:
        """Return a tensor with the norm of each part, over the modules in `where`.

        >>> t.split.norms("encoder")
        """
        return torch.from_numpy(analysis.norms(self._record, self._parameters(where)))

    def shares(self, where: Where = "**") -> Tensor:
        """Return a tensor with each part's product with the whole gradient, over the whole's square.

        They sum to 1, and a negative one pulls against the rest. They are NaN if the whole is zero in `where`.
        """
        return torch.from_numpy(analysis.shares(self._record, self._parameters(where)))

    def cosines(self, where: Where = "**") -> Tensor:
        """Return the matrix of the terms' cosines, with NaN for a term that has no gradient in `where`."""
        if self._record.by != "terms":
            raise GradtapError("Cosines are kept for split='terms'. For samples, shares() tells which pull together.")
        return torch.from_numpy(analysis.cosines(analysis.pairs(self._record, self._parameters(where))))

    @property
    def noise_scale(self) -> float:
        """The simple gradient noise scale (McCandlish et al., 2018), which estimates the critical batch size.

        It is the ratio of two unbiased estimates from this one batch, and inf if that of the mean's square is not
        positive. A watch with split="samples" smooths both over many batches.
        """
        if self._record.by != "samples":
            raise GradtapError("The noise scale comes from the samples' gradients. Trace with split='samples'.")
        if self._record.noise_scale is None:
            raise GradtapError("The noise scale needs two samples at least, and this batch has one. See batch_dim.")
        return self._record.noise_scale

    def rows(self) -> list[dict[str, Any]]:
        """Return a plain dict for each parameter and part, with the keys name, part, norm and share."""
        record, rows = self._record, []
        for name in record.products:
            columns = self.parts, analysis.norms(record, [name]).tolist(), analysis.shares(record, [name]).tolist()
            rows += [
                {"name": name, "part": part, "norm": norm, "share": share if share == share else math.nan}
                for part, norm, share in zip(*columns, strict=True)
            ]
        return rows

    def _parameters(self, where: Where) -> list[str]:
        record = self._record
        first_names = {**{name: name for name in record.products}, **record.aliases}
        modules = dict(self._modules)
        for name in first_names:  # a container never runs, and a saved trace knows only those that did
            for outer in _outer_names(name):
                modules.setdefault(outer, None)
        selected = selectors.selected_names(where, modules)
        reached = {first for name, first in first_names.items() if not selected.isdisjoint(_outer_names(name))}
        return [name for name in record.products if name in reached]

    def _lines(self) -> "Lines":
        from gradtap._output.split import write_split
        from gradtap._output.terminal import Lines

        lines = Lines()
        write_split(lines, self._record)
        return lines

    def __repr__(self) -> str:
        return str(self._lines())

    def __rich__(self) -> "Text":
        return self._lines().__rich__()


def _outer_names(parameter: str) -> list[str]:
    parts = parameter.split(".")
    return [".".join(parts[:count]) for count in range(len(parts))]


def only_split(record: TraceRecord, passes: list[int], names: Names | None) -> Split:
    """That of the one pass that reached the parameters."""
    from gradtap._output.split import refusal

    found = {number: split for number in passes if (split := record.passes[number].split) is not None}
    if len(found) > 1:
        raise GradtapError(
            f"{len(found)} backward passes reached the parameters, and each has a split of its own. "
            f"Read one of {listed([f't.passes[{number}].split' for number in found], 3, quote=False)}."
        )
    if not record.split_by:
        raise GradtapError("This trace has no split. Pass split='samples' or split='terms' to gradtap.trace.")
    if not passes:
        raise GradtapError("No backward pass has run in this trace, so it has no split. Call loss.backward() in it.")
    if not found:
        raise GradtapError(
            "No gradient reached a parameter of the traced model here, and a split divides that gradient. "
            "Trace the model that is trained, and read the pass that trains it."
        )
    (split,) = found.values()
    if split.refusal:
        raise GradtapError(refusal(split))
    modules: dict[str, nn.Module | None] = dict.fromkeys(call.name for call in record.calls if call.kind == "module")
    if names is not None:
        modules.update([*names.aliases, *names.modules()])
    return Split(split, modules)
