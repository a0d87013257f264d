"""`Run`: what a watch recorded."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradtap._errors import GradtapError, listed
from gradtap._findings import Finding
from gradtap._output.display import Displayed
from gradtap._records import FindingRecord

if TYPE_CHECKING:
    from gradtap._output.terminal import Lines


class Run(Displayed):
    """A training run that `watch` recorded, as it stood when `load` opened it.

        run = gradtap.load("runs/a")
        print(run)  # the findings, then the loss and each layer's gradient over time
        run.save("a.html")

    Load it again to see the steps that were written since.
    """

    __module__ = "gradtap"

    def __init__(self, folder: Path) -> None:
        from gradtap._analysis.ranks import View
        from gradtap._store.reader import Store

        self._view: View = View(Store(folder.absolute()))

    def rows(self, rank: int | None = None) -> list[dict[str, Any]]:
        """Return the statistics as plain dicts: a few for every step, and one for each tensor in a sampled step.

            pandas.DataFrame(run.rows()).query("kind == 'param_grad'")

        Args:
            rank: The rank whose own numbers to give. None merges all ranks into the numbers of the whole batch.

        Any `GradScaler` factor is divided out. The keys are:

            step, optimizer: The step, and the number of the optimizer that took it.
            name, key: The module and its tensor; for a parameter, its full name.
            kind: At every step, "loss" and each group's "lr" (both in `mean`), and the gradient's norm before and
                after clipping, "total_grad" and "applied_grad". At sampled steps, "activation", "grad_output",
                "grad_input", "tap", "param_grad" and "update". A large weight's update is an estimate. With `split`,
                "term" (its `norm`), "conflict" (two terms as name and key, their cosine in `mean`) and "noise_scale".
            numel, mean, var, norm, absmax, zeros, nonfinite: As in `Trace.rows`.
            histogram: Pairs [power, count]: about `count` entries are between 10^power and ten times that in size.
            weight_norm: For an update, the norm of the weight, by which the row's numbers are divided.
        """
        from gradtap._analysis import ranks, run_rows

        store = self._view.store
        if rank is not None and (type(rank) is not int or rank not in store.ranks):
            known = listed(list(map(str, sorted(store.ranks))), 16, quote=False) or "none yet"
            raise GradtapError(f"This run has no rank {rank!r}. Its ranks are {known}; None merges them.")
        if rank is None:
            return run_rows.rows(self._view)
        return run_rows.rows(ranks.View(store, rank))

    @property
    def findings(self) -> list[Finding]:
        """A list of what looks wrong, each a `Finding` with the `step` at which it began, errors first.

        >>> [(finding.kind, finding.step) for finding in run.findings]
        [('spike', 412)]
        """
        return list(self._findings)

    @functools.cached_property
    def _findings(self) -> list[Finding]:
        from gradtap._diagnose import diagnosis

        return [Finding(record) for record in diagnosis.of_run(self._view)]

    def save(self, path: str | os.PathLike[str], *, source: bool = True) -> None:
        """Write the run as one page for a browser. Returns None.

            run.save("a.html")

        Args:
            path: The file to write, which must end in ".html".
            source: False leaves out the text of your source lines, and the names of taps and terms.
                File names and line numbers stay.
        """
        from gradtap._output.page import document

        if not document.is_page(path):
            raise GradtapError(f"A run is saved already, in {self._view.store.folder}. For its page, pass 'x.html'.")
        document.save(path, self._page(), source=source)

    def _without_source(self) -> tuple[list[dict[str, Any]], list[Finding]]:
        """Its rows and findings."""
        from gradtap._analysis import sourceless

        aliases = sourceless.aliases_in_runs([self._view])
        findings = [Finding(sourceless.finding(record, aliases)) for record in self._records()]
        return [sourceless.row(row, aliases) for row in self.rows()], findings

    def _records(self) -> list[FindingRecord]:
        return [finding._record for finding in self._findings]

    def _lines(self) -> "Lines":
        from gradtap._output.findings import write_findings
        from gradtap._output.run import write_heading, write_tables
        from gradtap._output.terminal import Lines

        lines = Lines()
        write_heading(lines, self._view)
        if self._view.steps or self._findings:
            write_findings(lines, self._records())
        if self._view.steps:
            write_tables(lines, self._view)
        return lines

    def _page(self) -> dict[str, Any]:
        from gradtap._output.page import document

        return document.of_runs([(self._view, self._records())])
