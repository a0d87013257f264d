"""Finds the cause of a spike: by a replay where that is safe, and else from the batch and the parameters' norms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._analysis import gradients, jumps
from gradtap._analysis.explain import PassIndex
from gradtap._calls import entries
from gradtap._errors import listed
from gradtap._measure import stats
from gradtap._records import FindingRecord, Side, Site, TraceRecord, concatenate
from gradtap._store.lines import Jump, SampleLine
from gradtap._watch.blame import Blame
from gradtap._watch.guard import KeptForward, row_norms
from gradtap._watch.pending import WatchedPass
from gradtap._watch.replay import CannotReplay, Replay, Replayer
from gradtap._words import number, title

Usual = dict[tuple[str, str], float]  # by name and kind: the typical entry in an ordinary step
_MEND = "Look at the {}batch. If it is sound, lower the learning rate or clip the gradient."
_ODD_ROW = 10  # times the median row's norm


class _Culprit(NamedTuple):
    where: str
    site: Site | None
    why: str
    factor: float = 0.0  # times the usual size


class _Growth(NamedTuple):
    call: int | None  # None for the code after the model
    factor: float  # times the usual size


@dataclass
class Spike:
    backward: WatchedPass
    norm: float
    typical: float
    scale: float
    jumps: list[Jump]  # of each parameter
    sample: SampleLine | None  # the last ordinary one
    activations: dict[str, float]  # the typical entries now, if this step is sampled too
    weight_norms: dict[str, float]

    def __post_init__(self) -> None:
        self.usual = _typical_entries(self.sample)
        self.order = [name for name, kind in self.usual if kind == "activation"]  # as they begin
        self.limit = math.sqrt(self.norm / self.typical)


def blame(spike: Spike, replayer: Replayer | None) -> Blame:
    """With no `replayer` for a spike that is only listed."""
    cause = jumps.headline(spike.norm, spike.typical)
    finding = FindingRecord("spike", "warning", "", None, cause, "this step's update, unless it is clipped.")
    with _torch.unseen():
        odd_input, odd_rows = _odd_input(spike), _odd_grad_outputs(spike)

    def read(results: list[Replay]) -> Blame:
        result, culprit = _where_it_grows(results, spike)
        finding.where, finding.site, finding.mend = culprit.where, culprit.site, _MEND.format("saved ")
        finding.site = finding.site or result.forward.site
        clue = f"{odd_input.why} {culprit.why}" if odd_input else f"{culprit.why} {odd_rows.why if odd_rows else ''}"
        finding.cause += f" {clue.strip()}"
        found = Blame.replayed(finding, result, max(map(_gradient_norm, results)))
        found.clue, largest = clue.strip(), max(results, key=_gradient_norm)
        # Else the spike is from elsewhere: another rank, or a penalty on the weights.
        found.split = largest.split if _gradient_norm(largest) > spike.limit * spike.typical else None
        return found

    why_not, forward = "Only the first spikes are replayed and saved.", None
    if replayer is not None:
        try:
            return replayer.study(spike.backward.forwards, spike.scale, read, lost=False)
        except CannotReplay as reason:
            why_not = f"The step could not be replayed: {reason}."
            forward = next((kept.number for kept in spike.backward.forwards if kept.call is not None), None)
    in_forward = odd_input or _odd_weight(spike) or _first_large_output(spike.activations, spike)
    clue = in_forward or odd_rows or _Culprit("", None, "")
    layer, about_layers = jumps.culprit(spike.jumps, spike.order)
    finding.where, finding.site = clue.where if in_forward else layer or clue.where, clue.site
    finding.cause = " ".join(filter(None, [cause, clue.why, about_layers, why_not]))
    finding.mend = _MEND.format("" if forward is None else "saved ")
    return Blame(finding, forward, None, clue.factor, f"{clue.why} {why_not}".strip())


def _typical_entries(line: SampleLine | None) -> Usual:
    """The root mean square, as a replay takes it: of a module's first output, and over all gradients of a side."""
    sums: dict[tuple[str, str], tuple[float, int]] = {}
    if line is not None:
        for name, kind, norm, numel in zip(line.name, line.kind, line.norm, line.numel, strict=True):
            norm_so_far, count = sums.get((name, kind), (0.0, 0))
            if not (count and kind == "activation"):
                sums[name, kind] = (math.hypot(norm_so_far, norm or 0.0), count + numel)
    return {key: norm / math.sqrt(count) for key, (norm, count) in sums.items()}


# What is known with no replay


def _odd_rows(norms: Tensor) -> tuple[str, float] | None:
    """The few rows that are far above the median, and by how much the largest is."""
    norms = norms.cpu()
    median = float(norms[norms > 0].median()) if len(norms) > 2 else math.nan
    if not float(norms.max()) > _ODD_ROW * median:
        return None
    rows = torch.nonzero(norms > math.sqrt(median * float(norms.max()))).flatten().tolist()
    which = f"Row {rows[0]}" if len(rows) == 1 else f"Rows {listed(list(map(str, rows)), 4, quote=False)}"
    return which, float(norms.max()) / median


def _odd_input(spike: Spike) -> _Culprit | None:
    usual = {(each.module, each.key): each.rms for each in spike.sample.inputs} if spike.sample else {}
    for forward in sorted(spike.backward.forwards, key=lambda forward: forward.number):
        for key, tensor in entries.entries(forward.inputs()).items():
            if not (_torch.is_ordinary(tensor) and tensor.numel()) or tensor.requires_grad:
                continue  # what has a graph is another model's output
            where, was = _first_layer(spike, forward), usual.get((forward.name, key))
            factor = stats.of(tensor).rms / was if was else math.nan
            if not factor <= math.sqrt(jumps.UNUSUAL) and (rows := _odd_rows(row_norms(tensor))):
                why = f"{rows[0]} of the input {key!r}: up to {number(rows[1])} times the size of the other rows."
                return _Culprit(where, forward.site, why, rows[1])
            if factor > jumps.UNUSUAL:
                why = f"The input {key!r} is {number(factor)} times its size in the last sampled step."
                return _Culprit(where, forward.site, why, factor)
    return None


def _first_layer(spike: Spike, forward: KeptForward) -> str:
    """The first to run that has parameters."""
    owners = {jump.name.rpartition(".")[0] for jump in spike.jumps}
    prefix = f"{forward.name}." if forward.name else ""
    return next((name for name in spike.order if name in owners and name.startswith(prefix)), forward.name)


def _odd_grad_outputs(spike: Spike) -> _Culprit | None:
    for forward in spike.backward.forwards:
        norms = [row_norms(grad) for grad in forward.grad_outputs.values() if _torch.is_ordinary(grad) and grad.numel()]
        for rows in filter(None, map(_odd_rows, [*norms, *(outline[0] for outline in forward.outlines.values())])):
            why = (
                f"{rows[0]} of the output: the loss sends back up to {number(rows[1])} times the other rows' gradient."
            )
            return _Culprit("loss", spike.backward.site, why, rows[1])
    return None


def _odd_weight(spike: Spike) -> _Culprit | None:
    line = spike.sample
    was = dict(zip(line.name, line.weight_norm, strict=True)) if line else {}
    # A bias or an adapter starts near zero, and grows many times over in any run.
    large = sorted(norm for norm in was.values() if norm)
    for name, norm in spike.weight_norms.items():
        if (old := was.get(name)) and old >= large[len(large) // 4] and norm > _ODD_ROW * max(old, large[-1] / 3):
            why = f"The weight {name} is {number(norm / old)} times its size in the last sampled step."
            return _Culprit(name.rpartition(".")[0], None, why, norm / old)
    return None


def _first_large_output(activations: dict[str, float], spike: Spike) -> _Culprit | None:
    """`activations` are in the order in which the calls ended."""
    factors = {name: size / was for name, size in activations.items() if (was := spike.usual.get((name, "activation")))}
    largest = max(factors.values(), default=0.0)
    if not largest > max(jumps.UNUSUAL, math.sqrt(spike.limit)):
        return None
    name = next(name for name, factor in factors.items() if factor >= max(jumps.UNUSUAL, math.sqrt(largest)))
    why = f"The output of {title(name)} is the first that is unusual, at {number(factors[name])} times its size"
    ending = ", so look at the batch." if name == next(iter(factors)) else " in the last sampled step."
    return _Culprit(name, None, why + ending, factors[name])


# From a replay


def _gradient_norm(result: Replay) -> float:
    return math.hypot(*(param.norm for param in result.trace._record.passes[0].params.values()))


def _where_it_grows(results: list[Replay], spike: Spike) -> tuple[Replay, _Culprit]:
    """The first activation that is far over its usual size; else the first such gradient, going backward."""
    loss_site = spike.backward.site
    for result in results:
        if culprit := _first_large_output(result.activations, spike):
            sites = (call.site for call in result.trace._record.calls if call.name == culprit.where)
            return result, culprit._replace(site=next(sites, None))
    for result in reversed(results):
        record = result.trace._record
        grown = _first_grown(record, spike.usual, spike.limit)
        if grown is None:
            continue
        if grown.call is None:
            why = (
                f"The loss already sends back {number(grown.factor)} times the usual gradient, so look at the targets."
            )
            return result, _Culprit("loss", loss_site, why)
        if culprit := _steepest(record, grown.call):
            return result, culprit
    where, why = jumps.culprit(spike.jumps, spike.order)
    return results[-1], _Culprit(where, None, f"No activation or gradient between layers stands out. {why}".strip())


def _in_backward_order(record: TraceRecord) -> list[tuple[int, Side]]:
    """Each call's grad_output, then the gradients of the calls inside it from the last, and then its grad_input."""
    # Sort by the time in the forward: call `n` begins at `2n`, and ends just after the last call inside it begins.
    events: list[tuple[int, int, int, Side]] = []
    last_inside: dict[int | None, int] = {}
    for call in reversed(range(len(record.calls))):
        last_inside.setdefault(call, call)
        last_inside.setdefault(record.calls[call].parent, last_inside[call])
        events.append((2 * last_inside[call] + 1, -call, call, "grad_output"))  # on a tie, the outer call ends later
        events.append((2 * call, 0, call, "grad_input"))
    return [(call, side) for _, _, call, side in sorted(events, reverse=True)]


def _first_grown(record: TraceRecord, usual: Usual, limit: float) -> _Growth | None:
    """The call inside which the gradient first outgrows its usual size."""
    growths = []
    for call, side in _in_backward_order(record):
        parts = gradients.measured(record.passes[0], call, side)
        if parts and (was := usual.get((record.calls[call].name, side))):
            grown_in = call if side == "grad_input" else record.calls[call].parent
            growths.append(_Growth(grown_in, concatenate(parts).rms / was))
    largest = max((growth.factor for growth in growths), default=0.0)
    if not largest > limit:
        return None
    # The whole may have jumped much further than any layer, as through a learned weight of the loss.
    bound = min(limit, max(jumps.UNUSUAL, math.sqrt(largest)))
    return next(growth for growth in growths if growth.factor > bound)


def _steepest(record: TraceRecord, call: int) -> _Culprit | None:
    """The op with the largest gain among a call's own."""
    index = PassIndex(record, record.passes[0])
    moves = [index.move(step) for step in index.backward.steps if record.ops[step.op].call == call]
    moves = [move for move in moves if move.gain and move.call is not None]
    move = max(moves, key=lambda move: move.gain or 0, default=None)
    if move is None or move.call is None:
        return None
    why = f"It grows most at {move.name}, with gain {number(move.gain or 0)}: {move.reason}."
    return _Culprit(index.addresses[move.call], move.site, why)
