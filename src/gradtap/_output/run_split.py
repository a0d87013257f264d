"""A run's terms and noise scale as text. Each step has a split for every optimizer that steps from its backward."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy

from gradtap._analysis import split as analysis
from gradtap._analysis.run_split import StepSplit, summed
from gradtap._output.split import noise_sentence
from gradtap._output.terminal import Lines
from gradtap._words import count

_MOST_TERMS, _MOST_PAIRS = 8, 3
_RECENT = 5  # sampled steps, on which the remarks rest


def curves(steps: list[list[StepSplit]]) -> dict[str, list[float]]:
    """The largest terms' norms, the cosines of the most opposed, and the noise scale."""
    norms, cosines, noise = defaultdict(list), defaultdict(list), defaultdict(list)
    for splits in steps:
        whole = summed(splits)
        for name, norm in whole.norms().items():
            norms[f"term {name}"].append(norm)
        for (first, second), cosine in whole.conflicts().items():
            cosines[f"cos {first}, {second}"].append(cosine)
        for place, split in enumerate(splits):
            if math.isfinite(split.noise_scale):
                noise["noise scale" + f" {place}" * (len(splits) > 1)].append(split.noise_scale)
    largest = sorted(norms, key=lambda label: -norms[label][-1])[:_MOST_TERMS]
    opposed = sorted(cosines, key=lambda label: float(numpy.mean(cosines[label])))[:_MOST_PAIRS]
    terms = {label: norms[label] for label in norms if label in largest}
    return terms | {label: cosines[label] for label in opposed} | noise


def write_remarks(lines: Lines, steps: list[list[StepSplit]]) -> None:
    if steps:
        for remark in on_terms(steps):
            lines.wrap((remark, "yellow"), hang=2)
        for note in notes(steps):
            lines.wrap(note, hang=2)


def _recent(steps: list[list[StepSplit]]) -> StepSplit:
    """Each step counts alike, or one spike would make every other term look swamped."""
    scaled = []
    for splits in steps[-_RECENT:]:
        size = sum(float(split.pairs.trace()) for split in splits)
        unit = size if 0 < size < math.inf else 1.0
        scaled += [dataclasses.replace(split, pairs=split.pairs / unit) for split in splits]
    return summed(scaled)


def on_terms(steps: list[list[StepSplit]]) -> list[str]:
    recent = _recent(steps)
    remarks = analysis.remarks(recent.terms, list(recent.norms().values()), recent.shared_pairs())
    return [f"In the last {count(len(steps[-_RECENT:]), 'sampled step')}: {remark}" for remark in remarks]


def notes(steps: list[list[StepSplit]]) -> Iterator[str]:
    if len(steps[-1]) == 1 and not math.isnan(scale := steps[-1][0].noise_scale):
        yield f"{noise_sentence(scale)} A step here has {count(steps[-1][0].samples, 'sample')}."
    if _recent(steps).is_estimate:
        yield "The split is merged over the ranks from sketches, to about 1% of one rank's gradient."
