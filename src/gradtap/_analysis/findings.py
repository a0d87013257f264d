"""All of a trace's findings, in order of severity."""

from collections.abc import Iterable

from gradtap._analysis import depth
from gradtap._records import FindingRecord, TraceRecord

_ORDER = {"error": 0, "warning": 1, "note": 2}


def by_severity(findings: Iterable[FindingRecord]) -> list[FindingRecord]:
    return sorted(findings, key=lambda finding: _ORDER[finding.severity])


def all_findings(record: TraceRecord) -> list[FindingRecord]:
    return by_severity([*record.findings, *depth.findings(record)])
