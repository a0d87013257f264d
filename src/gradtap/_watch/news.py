"""Tells of a watch's findings: in the log as they happen, and in the run's folder."""

import logging

from gradtap._findings import Finding
from gradtap._records import FindingRecord
from gradtap._store import lines
from gradtap._store.writer import Writer
from gradtap._words import plain


def announce(finding: FindingRecord, *, is_part: bool = False) -> None:
    """`is_part` if other ranks have the rest of the gradient."""
    prefix = "gradtap, of this rank's part of the gradient" if is_part else "gradtap"
    text = "\n".join(map(plain, str(Finding(finding)).splitlines()))
    logging.getLogger("gradtap").warning("%s: %s", prefix, text)


def write(
    writer: Writer,
    finding: FindingRecord,
    *,
    evidence: float,
    optimizer: int | None = None,
    part: lines.PartOfSpike | None = None,
) -> None:
    assert finding.step is not None
    text, record = str(Finding(finding)), lines.encode(finding).decode()
    writer.write(lines.FindingLine(finding.step, optimizer, finding.kind, text, record, evidence, part))
