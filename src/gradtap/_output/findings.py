"""Findings as text."""

from collections.abc import Sequence

from gradtap._findings import headline, related_lines
from gradtap._output.terminal import Lines
from gradtap._records import FindingRecord

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


def write_findings(lines: Lines, findings: Sequence[FindingRecord]) -> None:
    if not findings:
        lines.add(("No findings.", "green"))
    for finding in findings:
        lines.blank()
        lines.wrap((headline(finding), _STYLES[finding.severity]))
        if finding.site is not None:
            lines.source(finding.site, indent=2)
        lines.wrap(finding.cause, indent=2)
        for label, site in related_lines(finding):
            lines.source(site, indent=2, label=f"{label} ")
        for label, text in (("Affects: ", finding.affects), ("Mend: ", finding.mend)):
            if text:
                lines.wrap((label, "bold"), text, indent=2)
