"""Finds the summands of a loss. It goes back from the loss through sums and constant factors, as far as they lead."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._ops import kinds
from gradtap._records import Site, TermRecord
from gradtap._split.extra_passes import Divert, Edge, Flow, Subgraph, in_own_pass
from gradtap._split.products import Refusal
from gradtap._split.term_notes import Note, TermNotes
from gradtap._torch import GradFn

MOST_TERMS = 32
_MOST_ALIKE = 8  # terms from one line, beyond which they count as one
_SHORT = 12  # nodes, in the formula of a penalty on one weight
_MOST_CANCELLED = 4  # times the remainder
_SUMS = frozenset({"add", "sub", "rsub", "stack", "cat"})
_REDUCTIONS = frozenset({"sum", "mean", "nansum"})
_LINEAR = _REDUCTIONS | kinds.family(
    "neg view unsafe_view reshape_alias squeeze unsqueeze clone to_copy alias expand index masked_select"
)
_WEIGHINGS = kinds.family("add sub mul div")


@dataclass(eq=False)
class LossTerm:
    record: TermRecord
    edges: list[Edge] = field(default_factory=list)
    values: list[Tensor | None] = field(default_factory=list)  # at those edges, without their weights
    entry: int | None = None  # its place, if it is one entry of a vector of losses

    def own(self, gradient: Tensor) -> Tensor:
        if self.entry is None:
            return gradient
        return torch.where(torch.arange(len(gradient), device=gradient.device) == self.entry, gradient, 0)


class TermFinder:
    def __init__(self, notes: TermNotes, seeds: Flow, names: dict[Tensor, str]) -> None:
        self._notes, self._seeds, self._names = notes, seeds, names
        self._top: set[GradFn] = set()  # the nodes between the loss and its terms
        self._summands: dict[Edge, list[Edge]] = {}  # each with the chain of linear ops that it ends
        self._sums: dict[Edge, list[Edge]] = {}  # likewise, from the outermost
        self._vectors: dict[Edge, GradFn] = {}  # summands with a loss in each entry, and what put those together
        self._sum_of: dict[Edge, Edge] = {}  # by operand
        pending = [(edge, len(seeds) == 1) for edge in reversed(seeds)]
        while pending:  # not by recursion: a sum over a long loop is as deep as the loop is long
            edge, is_whole_loss = pending.pop()
            pending += [(operand, False) for operand in reversed(self._open(edge, is_whole_loss=is_whole_loss))]
        self.terms = self._grouped()

    def _open(self, edge: Edge, *, is_whole_loss: bool) -> list[Edge]:
        """The operands of the sum that this value is, or none if it is a term."""
        chain = _chain(edge)
        node = chain[-1][0]
        notes = [] if is_whole_loss else [self._notes.on(link) for link in chain]
        # A sum of vectors inside something that has a name is a part of its formula.
        is_one = any(note.tap for note in notes) or (_name_in_source(notes[:-1]) and not _is_of_numbers(node))
        is_one = is_one or any(self._notes.on(link).is_loss for link in chain)
        if is_one or not self._is_sum_of_losses(chain[-1]):
            if not is_one and (joint := _joint_of(chain[-1])) is not None:
                self._top.update(node for node, _ in chain[:-1])
                edge = chain[-1]
                self._vectors[edge] = joint
            self._summands.setdefault(edge, chain)
            return []
        is_known = node in self._top
        self._top.update(node for node, _ in chain)
        self._sums[edge] = chain
        self._sum_of.update(dict.fromkeys(_operands(node), edge))
        return [] if is_known else _operands(node)

    def _is_sum_of_losses(self, edge: Edge) -> bool:
        """`a + b` of two numbers is one. Of larger tensors it may as well be a part of one term's formula."""
        node, operands = edge[0], _operands(edge[0])
        if _torch.function_of(node) is not None or _torch.name_of(node) not in _SUMS:
            return False
        if _is_of_numbers(node):
            return True
        if _torch.name_of(node) in ("stack", "cat"):
            return False
        is_large = sum(size > 1 for size in _torch.output_shape(*edge)) > 1
        return not (is_large and self._notes.on(edge).is_in_model) and all(map(self._looks_like_a_loss, operands))

    def _looks_like_a_loss(self, edge: Edge) -> bool:
        link: Edge | None = edge
        while link is not None:
            note = self._notes.on(link)
            is_named = note.variable and not note.is_in_model
            if note.tap or is_named or _torch.name_of(link[0]) in _REDUCTIONS or "loss" in link[0].name().lower():
                return True
            last, link = link, _only_operand(link)
        return self._is_sum_of_losses(last)

    def _record(self, chain: list[Edge]) -> TermRecord:
        notes = [self._notes.on(link) for link in chain]
        made = [note for note in notes if note.op]
        # The op that makes it a loss, and not those that then weigh or reshape it.
        maker = next((note for note in made if note.op in _REDUCTIONS), made[-1] if made else Note())
        if made and made[-1] is notes[-1] and "loss" in chain[-1][0].name().lower():
            maker = made[-1]
        tap = next(filter(None, (note.tap for note in notes)), "")
        leaf = _torch.leaf_of(chain[-1][0])
        plain = tap or (self._names.get(leaf, "") if leaf is not None else "") or _op_and_line(maker, chain[-1][0])
        # In `total = 0` and then `total = total + fit`, the first term is `fit`.
        totals_last = sorted(chain, key=lambda link: _torch.name_of(link[0]) == "add" and link is not chain[-1])
        return TermRecord(tap or _name_in_source(list(map(self._notes.on, totals_last))) or plain, plain, maker.site)

    def _grouped(self) -> list[LossTerm]:
        """A penalty that is summed over the parameters is one term, and so is a loss that a long loop adds up."""
        records = {edge: self._record(chain) for edge, chain in self._summands.items()}
        alike: dict[tuple[str, str, Site | None], list[Edge]] = defaultdict(list)
        for edge, record in records.items():
            alike[record.name, record.plain_name, record.site].append(edge)
        terms: dict[object, LossTerm] = {}
        for edges in alike.values():
            is_one = len(edges) > _MOST_ALIKE or all(map(self._is_of_one_weight, edges))
            for edge in edges:
                terms[edge] = terms[edges[0]] if is_one and edge is not edges[0] else LossTerm(records[edge])
                terms[edge].edges.append(edge)
                terms[edge].values.append(self._notes.on(edge).value)
        found = [each for term in dict.fromkeys(terms[edge] for edge in records) for each in self._entries(term)]
        if len(found) > MOST_TERMS:
            raise Refusal(
                f"the loss has {len(found)} terms, and at most {MOST_TERMS} are split. Name some of their sums with "
                "gradtap.tap, so that each counts as one"
            )
        self._name_after_sums(found)
        _number_repeats([term.record for term in found])
        return found

    def _entries(self, term: LossTerm) -> list[LossTerm]:
        """Each loss in a vector is a term, with the learned weight that it may have."""
        edge = term.edges[0]
        if len(term.edges) > 1 or edge not in self._vectors:
            return [term]
        joint, whole = self._vectors[edge], term.record
        if _torch.name_of(joint) == "stack":
            records = [self._record(_chain(operand)) for operand in _operands(joint)]
        else:
            name = self._notes.on(edge).variable or whole.name
            places = range(_torch.output_shape(*edge).numel())
            records = [TermRecord(f"{name}[{n}]", f"{whole.plain_name}[{n}]", whole.site) for n in places]
        return [LossTerm(record, term.edges, term.values, entry) for entry, record in enumerate(records)]

    def _name_after_sums(self, terms: list[LossTerm]) -> None:
        """A term of many summands takes the name of a sum that has no others."""
        under: dict[Edge, set[LossTerm]] = defaultdict(set)
        for term in terms:
            for edge in term.edges:
                while edge in self._sum_of and term not in under[edge := self._sum_of[edge]]:
                    under[edge].add(term)
        for edge, chain in reversed(self._sums.items()):
            if len(under[edge]) == 1 and len((term := next(iter(under[edge]))).edges) > 1:
                term.record.name = _name_in_source(list(map(self._notes.on, chain))) or term.record.name

    def _is_of_one_weight(self, edge: Edge) -> bool:
        nodes = list(itertools.islice(_torch.walk([edge[0]]), _SHORT + 1))
        is_by_a_layer = any(_torch.name_of(node) in ("addmm", "mm", "convolution", "embedding") for node in nodes)
        leaves = [leaf for node in nodes if (leaf := _torch.leaf_of(node)) is not None]
        return len(nodes) <= _SHORT and not is_by_a_layer and sum(leaf in self._names for leaf in leaves) == 1

    def seeds(self, hooks: Divert) -> list[Flow]:
        """For each term, what the loss sends to it."""
        arrived: Flow = {}

        def stop_at_terms(edge: Edge, gradient: Tensor) -> Tensor | None:
            if edge not in self._summands:
                return hooks(edge, gradient)
            arrived[edge] = gradient
            return None

        top = Subgraph(self._top | {node for node, _ in self._summands})
        in_own_pass(lambda: top.run(self._seeds, stop_at_terms))
        return [{edge: term.own(arrived[edge]) for edge in term.edges if edge in arrived} for term in self.terms]


def value_of(term: LossTerm, seeds: Flow) -> float | None:
    """With its weight, and with any loss scale."""
    total = 0.0
    for edge, value in zip(term.edges, term.values, strict=True):
        if value is None or value.is_complex() or edge not in seeds:
            return None
        total += float(torch.sum(_torch.widened(value) * seeds[edge]))
    return total


def remainder(
    wholes: dict[Tensor, Tensor], others: list[dict[Tensor, Tensor]], seeds: Flow
) -> dict[Tensor, Tensor] | None:
    """One term's gradient as what the others leave of the whole, which saves its pass. None if that loses digits."""
    if not others:
        return wholes
    found = {}
    for weight in map(_torch.leaf_of, _torch.walk(node for node, _ in seeds)):
        if weight is not None and weight in wholes:
            theirs = [each[weight].to_dense() for each in others if weight in each]
            found[weight] = functools.reduce(torch.sub, theirs, wholes[weight].to_dense())
            own, *sizes = (float(torch.linalg.vector_norm(gradient)) for gradient in (found[weight], *theirs))
            if sizes and not sum(sizes) < _MOST_CANCELLED * own < math.inf:
                return None
    return found


def _operands(node: GradFn) -> list[Edge]:
    return [(parent, index) for parent, index in node.next_functions if parent is not None]


def _is_of_numbers(node: GradFn) -> bool:
    return all(_torch.output_shape(*operand).numel() == 1 for operand in _operands(node))


def _chain(edge: Edge) -> list[Edge]:
    chain = [edge]
    while (operand := _only_operand(chain[-1])) is not None:
        chain.append(operand)
    return chain


def _joint_of(edge: Edge) -> GradFn | None:
    """The `stack` or the last write that put this short vector together from numbers, which may then be weighed."""
    shape = _torch.output_shape(*edge)
    pending = [edge] if len(shape) == 1 and 1 < shape[0] <= _MOST_ALIKE else []
    for node, _ in itertools.islice(pending, _SHORT):
        name, operands = _torch.name_of(node), _operands(node)
        if name == "copy_slices" or (name == "stack" and len(operands) == shape[0]):
            return node
        if name in _WEIGHINGS:
            pending += [operand for operand in operands if _torch.output_shape(*operand) == shape]
    return None


def _only_operand(edge: Edge) -> Edge | None:
    """The value that this one is a linear function of, if it is of just one."""
    node, index = edge
    operands, name = _operands(node), _torch.name_of(node)
    if (function := _torch.function_of(node)) is not None:
        return _passed_through(node, index) if _torch.is_identity(function) else None
    is_numerator = name == "div" and node.next_functions[0][0] is not None
    is_linear = name in _LINEAR or name in _SUMS or name in ("mul", "dot") or is_numerator
    return operands[0] if is_linear and len(operands) == 1 else None


def _passed_through(node: GradFn, index: int) -> Edge | None:
    """The one operand of an identity that has the shape of this output."""
    shape = _torch.output_shape(node, index)
    alike = [n for n in range(_torch.output_count(node)) if _torch.output_shape(node, n) == shape]
    operands = [edge for edge in _operands(node) if _torch.output_shape(*edge) == shape]
    return operands[alike.index(index)] if len(operands) == len(alike) else None


def _name_in_source(notes: list[Note]) -> str:
    names = [*(note.key or note.variable for note in notes), *map(Note.assigned_name, notes)]
    return next(filter(None, names), "")


def _op_and_line(note: Note, node: GradFn) -> str:
    op = note.op or _torch.name_of(node)
    return op if note.site is None else f"{op} at {note.site.label}"


def _number_repeats(records: list[TermRecord]) -> None:
    for attribute in ("name", "plain_name"):
        totals, seen = Counter(getattr(record, attribute) for record in records), Counter[str]()
        for record in records:
            if totals[name := getattr(record, attribute)] > 1:
                setattr(record, attribute, f"{name}#{seen[name]}")
                seen[name] += 1
