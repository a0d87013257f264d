"""Splits each pass of a capture that reaches the model's parameters.

Extra passes come after the real one, so that no custom backward can spoil what the training needs. The graph is kept
for them, and then freed.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradtap import _torch
from gradtap._analysis import split as analysis
from gradtap._calls import state
from gradtap._calls.names import Names, join
from gradtap._capture.backward import Backward
from gradtap._capture.context import Context
from gradtap._capture.graph import Scope
from gradtap._capture.observer import Observer
from gradtap._capture.results import Share, add
from gradtap._errors import GradtapError
from gradtap._records import SplitRecord
from gradtap._split import products, samples, terms
from gradtap._split.extra_passes import Flow, Subgraph, edge_of, in_own_pass, send
from gradtap._split.hooks import HookGains
from gradtap._split.in_pass import InPass
from gradtap._split.products import Refusal
from gradtap._split.sums import SplitPass
from gradtap._split.tally import Tally
from gradtap._split.term_notes import TermNotes
from gradtap._split.tracking import ListTracker, SampleTracker

By = Literal["samples", "terms"]
OnSplit = Callable[[SplitPass], None]
MOST_PASSES = 1024  # for the samples of one batch
_ROUNDING = {torch.float64: 1e-6, torch.float32: 5e-3}  # and `_HALF_ROUNDING` for any narrower dtype
_HALF_ROUNDING = 0.2


@dataclass(frozen=True)
class SplitOptions:
    by: By
    batch_dim: int = 0
    takes_seeds: bool = False  # whether a pass may start from outputs with given gradients, as a replay's does
    most_passes: int = MOST_PASSES

    @staticmethod
    def of(split: object, batch_dim: object) -> "SplitOptions | None":
        """From a user's arguments."""
        if type(batch_dim) is not int:
            raise GradtapError(f"batch_dim must be the number of an axis, such as 0 or 1, not {batch_dim!r}.")
        if split is None:
            return None
        if not isinstance(split, str) or split not in ("samples", "terms"):
            raise GradtapError(f"split must be 'samples', 'terms' or None, not {split!r}. Each trace takes one.")
        return SplitOptions("samples" if split == "samples" else "terms", batch_dim)


class Splitter(Observer):
    """It writes each split into its pass's record. `on_split` is given that with the parts' gradients."""

    op_kinds = frozenset[str]()

    def __init__(self, context: Context, options: SplitOptions, on_split: OnSplit | None = None) -> None:
        self.context, self.options, self.on_split = context, options, on_split
        self.notes = TermNotes(context)
        self.trackers = [SampleTracker(context, options.batch_dim), ListTracker(context, options.batch_dim)]
        self._running: _PassSplit | None = None
        context.record.split_by = options.by
        context.observe(*([self.notes] if options.by == "terms" else self.trackers), self)

    def before_backward(self, scope: Scope, backward: Backward) -> None:
        if not backward.is_nested and scope.function is None:
            self._running = _PassSplit(self, backward)
            self._running.guard(self._running.prepare, scope)
        elif backward.is_nested and self._running is not None and backward.request.function == "backward":
            self._running.note_leaves(backward)
            self._running.guard(self._running.listen_to, backward)

    def after_backward(self, backward: Backward, error: BaseException | None) -> None:
        split = self._running
        if split is None or split.backward is not backward:
            return
        self._running = None
        try:
            if error is not None:
                split.record.refusal = "its backward raised"
            split.guard(split.finish)
        finally:
            if backward.keeps_graph and not backward.request.retain_graph and error is None:
                for node in filter(backward.wiring.runs, backward.wiring.nodes):
                    _torch.release_saved(node)
        if split.record.products or (split.record.refusal and split.reaches_weights):
            backward.results.record.split = split.record
            if self.on_split is not None:
                self.on_split(split.with_gradients())


class _PassSplit:
    def __init__(self, splitter: Splitter, backward: Backward) -> None:
        self._splitter, self._context, self.backward = splitter, splitter.context, backward
        self.record = SplitRecord(splitter.options.by)
        self.reaches_weights = False
        self._may_reach_weights = True
        self._names = {weight: name for name, weight in self._context.names.parameters().items()}
        self._tally = Tally(keeps_gradients=splitter.on_split is not None)
        self._scale = 1.0
        self._nodes: list[_torch.GradFn] = []
        self._wholes: dict[Tensor, Tensor] = {}  # the real pass's gradients
        self._run_extra_passes: Callable[[Subgraph], None] | None = None

    def guard(self, job: Callable[..., None], *args: object) -> None:
        """Whatever goes wrong, the user's backward goes on."""
        if self.record.refusal or not self._may_reach_weights:
            return
        try:
            job(*args)
        except Refusal as refusal:
            self.record.refusal = str(refusal)
        except _torch.Collective as error:
            self.record.refusal = f"{error}, which an extra pass must not do. Split a step in one process"
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:300]
            self.record.refusal = (
                f"running its backward again raised {type(error).__name__}: {first_line.rstrip('.')}. "
                "A split needs a graph that can be run twice, as with retain_graph=True"
            )

    # Before the real pass

    def prepare(self, scope: Scope) -> None:
        request, wiring = self.backward.request, self.backward.wiring
        if request.targets is not None:
            self._names = {t: self._names[t] for t in self._names if any(t is target for target in request.targets)}
        has_functions = any(map(_torch.function_of, wiring.nodes))  # whose backward may reach more leaves
        self.note_leaves(self.backward)
        self._refuse_sharded()
        self._may_reach_weights = self.reaches_weights or (has_functions and bool(self._names))
        if not self._may_reach_weights:
            return
        seeds = self._seeds()
        self._nodes = list(_torch.walk(node for node, _ in seeds))
        if any(_torch.is_compiled_function(_torch.function_of(node)) for node in self._nodes):
            raise Refusal("its forward was compiled, which hides its ops. Use gradtap.trace, which runs it eagerly")
        if self.record.by == "terms":
            self._splitter.notes.note_use(scope, [root for root in request.roots if isinstance(root, Tensor)])
            finder = terms.TermFinder(self._splitter.notes, seeds, self._names)
            self._plan_extra_passes(functools.partial(self._by_terms, finder))
        else:
            self._prepare_samples(samples.SampleGraph(self._splitter.trackers, seeds, self._nodes))

    def note_leaves(self, backward: Backward) -> None:
        self.reaches_weights = self.reaches_weights or any(leaf in self._names for leaf in backward.wiring.leaves)

    def _refuse_sharded(self) -> None:
        if _is_sharded(self._context.names):
            self.reaches_weights = True  # the leaves of the graph are gathered copies
            raise Refusal(
                "the parameters are sharded, so no rank has the whole gradient of a part. Split a step in one process "
                "or under DistributedDataParallel, or pass split=None"
            )

    def _seeds(self) -> Flow:
        seeds: Flow = {}
        for root, seed in zip(self.backward.request.roots, self.backward.request.seeds, strict=True):
            if not isinstance(root, Tensor):
                raise Refusal("it starts at a gradient edge. Call backward on the loss itself")
            if root.numel() != 1 and not self._splitter.options.takes_seeds:
                raise Refusal(
                    f"it starts at a tensor of shape {_torch.shape(root)}, and a split needs a loss that is a scalar. "
                    "Call backward on its sum or mean, as in (output * gradient).sum().backward()"
                )
            edge = edge_of(root)
            send(seeds, edge, _torch.fitted(torch.ones_like(root) if seed is None else seed.detach(), *edge))
        return seeds

    def _prepare_samples(self, graph: samples.SampleGraph) -> None:
        self.record.samples = graph.samples
        if graph.batches > 1:
            self.record.note = f"The loss comes from {graph.batches} batches, and a sample is the same row of each. "
        in_pass = InPass(graph, self._names)
        obstacle = in_pass.obstacle() or self._hook_outside_samples(graph)
        if not obstacle:
            in_pass.attach(self.backward, self._tally, self.guard)
            return
        if graph.samples > (most := self._splitter.options.most_passes):
            raise Refusal(
                f"{obstacle}, so each of the {graph.samples:,} samples needs a backward of its own, and at most "
                f"{most:,} are run. Split a smaller batch"
            )
        self.record.note += f"Each sample took a backward of its own, since {obstacle}."
        self._plan_extra_passes(functools.partial(self._by_samples, graph))

    def _hook_outside_samples(self, graph: samples.SampleGraph) -> str:
        """The fast way runs the nodes before a weight by itself, and so without their hooks."""
        producers = self.backward.wiring.producers
        nodes = (node for slot, (node, _) in producers.items() if slot.hooked and _torch.leaf_of(node) is None)
        return "a value that belongs to no sample has a hook" * any(node not in graph.labels for node in nodes)

    def _plan_extra_passes(self, run: Callable[[Subgraph], None]) -> None:
        self._hooks = HookGains(self.backward)
        self.listen_to(self.backward)
        self._run_extra_passes = run
        self.backward.keeps_graph = True

    def listen_to(self, backward: Backward) -> None:
        for leaf in backward.wiring.leaves:
            slot = self._context.graph.leaf(leaf)
            if leaf in self._names and slot in backward.wiring.incoming:
                backward.totals[slot].append(functools.partial(self._note_whole, leaf))

    def _note_whole(self, weight: Tensor, share: Share | None) -> None:
        if share is not None:
            known = self._wholes.get(weight)
            self._wholes[weight] = share.copy() if known is None else add(known, share.tensor)

    # After it

    def finish(self) -> None:
        scale = _torch.loss_scale(self.backward.request.roots)
        self._scale = 1.0 if scale is None else float(scale.factor) or 1.0
        if self._run_extra_passes is not None and self._wholes:
            passes = Subgraph(self._nodes)
            self._hooks.lend_to(passes)
            with _state_put_back(self._context.names, self._wholes):
                self._run_extra_passes(passes)
        record = self.record
        record.products = self._tally.results(self._names, record.samples, self._scale, self._rounding())
        record.note = record.note.rstrip()
        record.has_rest = self._tally.has_rest
        record.aliases = _aliases(self._context.names, self._names)
        record.noise_scale = analysis.noise_scale_of(record)

    def _rounding(self) -> float:
        dtypes = {dtype for node in self._nodes for dtype in _torch.output_dtypes(node)}
        return max(_ROUNDING.get(dtype.to_real(), _HALF_ROUNDING) for dtype in dtypes)

    def with_gradients(self) -> SplitPass:
        gradients, self._tally.gradients = self._tally.gradients, {}
        site = self.backward.results.record.site
        return SplitPass(self.record, site, self._names, {} if self.record.refusal else gradients, self._scale)

    def _by_terms(self, finder: terms.TermFinder, passes: Subgraph) -> None:
        seeds = finder.seeds(self._hooks.divert)
        for term, own in zip(finder.terms, seeds, strict=True):
            value = terms.value_of(term, own)
            term.record.value = None if value is None else value / self._scale
            self.record.terms.append(term.record)

        def run(own: Flow) -> dict[Tensor, Tensor]:
            return in_own_pass(functools.partial(passes.run, own, self._hooks.divert))

        others = list(map(run, seeds[1:]))
        # Only a pass for each term shows whether a custom backward is linear.
        is_exact = self._rounding() < _HALF_ROUNDING and not any(map(_torch.function_of, self._nodes))
        first = terms.remainder(self._wholes, others, seeds[0]) if is_exact or not others else None
        gradients = [run(seeds[0]) if first is None else first, *others]
        for weight, whole in self._wholes.items():
            self._tally.add_terms(weight, [each.get(weight) for each in gradients], whole)

    def _by_samples(self, graph: samples.SampleGraph, passes: Subgraph) -> None:
        rows: dict[Tensor, list[Tensor]] = {weight: [] for weight in self._wholes}
        parts = samples.parts(graph, passes, self._hooks.divert)
        for gradients in itertools.islice(parts, graph.samples):
            for weight, whole in self._wholes.items():
                rows[weight].append(products.gram([gradients.get(weight), whole])[0])
            gradients.clear()
        rest = next(parts)
        for weight, whole in self._wholes.items():
            self._tally.add_samples(weight, torch.stack(rows[weight]), rest.get(weight), whole)


def _is_sharded(names: Names) -> bool:
    tests = (_torch.is_dtensor, _torch.is_flat, _torch.is_flattened, _torch.is_partitioned)
    has_shards = any(test(parameter) for parameter in names.parameters().values() for test in tests)
    return has_shards or any(_torch.is_fsdp(module) for _, module in names.modules())


def _state_put_back(names: Names, wholes: dict[Tensor, Tensor]) -> contextlib.AbstractContextManager[None]:
    """A checkpoint runs a part of the forward again in each pass, and a custom backward may draw random numbers."""
    modules = [module for _, module in names.modules()]
    random = state.RandomState({gradient.device for gradient in wholes.values()})
    return state.again(state.Attributes(modules), state.Buffers(modules), random)


def _aliases(names: Names, known: dict[Tensor, str]) -> dict[str, str]:
    """The other names of tied weights, and of those in a module that stands at two places."""
    found = {}
    for path, module in (*names.aliases, *names.modules()):
        for key, weight in _torch.own_parameters(module).items():
            if weight in known and known[weight] != join(path, key):
                found[join(path, key)] = known[weight]
    return found
