"""`trace` and its result."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from torch import nn

from gradtap import _torch
from gradtap._addresses import Addresses
from gradtap._analysis import gradients
from gradtap._calls.call import Call
from gradtap._calls.loop import LoopThread
from gradtap._calls.names import Model, Names
from gradtap._calls.selectors import Where
from gradtap._calls.session import Session
from gradtap._capture import omissions
from gradtap._capture.alterations import Alterations
from gradtap._capture.call_log import Keep, KeptTensors
from gradtap._capture.fingerprints import Fingerprints
from gradtap._capture.memory_log import MemoryLog
from gradtap._capture.recorder import Recorder
from gradtap._capture.share_log import ShareLog
from gradtap._capture.time_log import TimeLog
from gradtap._diagnose.diagnosis import Diagnosis, of_trace
from gradtap._diagnose.evidence import FirstSteps, Verifying
from gradtap._diagnose.loop.training import Training
from gradtap._errors import GradtapError, Unhealthy, warn
from gradtap._findings import Finding
from gradtap._measure.sketches import sketch
from gradtap._output.display import Displayed
from gradtap._output.memory import MemoryRows, out_of_memory_note
from gradtap._parts import Split, only_split
from gradtap._records import FindingRecord, TraceRecord
from gradtap._split.splitter import By, SplitOptions, Splitter
from gradtap._store import traces
from gradtap._traced import Tap, TracedCall
from gradtap._words import count

if TYPE_CHECKING:
    from gradtap._output.terminal import Lines

_MOST_PASSES = 4  # that `print` shows
_RECORDING: set["Trace"] = set()  # for `close_all`, also those whose handle is lost


def trace(
    model: Model = None,
    where: Where = "**",
    *,
    keep: Keep = "grads",
    verify: bool = False,
    split: By | None = None,
    batch_dim: int = 0,
    inside: bool = False,
    force_grad: bool = False,
) -> "Trace":
    """Record the gradient at every selected call, and at every op, until the trace is closed.

        with gradtap.trace(model) as t:
            criterion(model(x), y).backward()
        print(t)  # one row a call, then the findings
        t["layer1.0"].grad_input

    Outputs, gradients and random state are those of a plain run. A trace is for a step or a few; for a whole
    training run, use `watch`.

    Args:
        model: A module; a dict of modules, whose keys prefix the names; or None for the outermost modules that run.
        where: The calls to record: a name ("layer1.0"), a glob ("**.attn"), a module, a module class, a torch
            function, a predicate `(name, module) -> bool`, or a list of these. The default is every module.
        keep: "stats" keeps no tensors, "grads" keeps the gradients, and "all" keeps the forward values too.
        verify: Whether to run the checks that call your code again. They test each custom `autograd.Function` by
            finite differences, and ask whether samples depend on each other or positions see their own targets.
        split: "samples" or "terms" divides the parameters' gradient among the batch's samples, or the loss's summands.
            Read it as `t.split`.
        batch_dim: The axis of the outermost call's first tensor that numbers the samples.
        inside: Whether to open attention and the recurrent layers into their parts, which selectors and `explain` then
            see. `where=torch.softmax` gives the attention weights, and `where=torch.lstm_cell` an LSTM's time steps.
            Results then agree with a plain run to rounding.
        force_grad: Whether to give a graph to the model's floating inputs and to embeddings' outputs, so that a frozen
            model has gradients. No parameter or input changes its flag or gets a `.grad`.

    Returns:
        A `Trace` that is recording already. `close()` ends it, and so does the end of a `with` block.
    """
    if keep not in ("stats", "grads", "all"):
        raise GradtapError(f"keep must be 'stats', 'grads' or 'all', not {keep!r}.")
    options = SplitOptions.of(split, batch_dim)
    names = Names(model)
    recorder, memory = _recorder(names, where, keep)
    if options is not None:
        Splitter(recorder.context, options)
    if inside or force_grad:
        recorder.capture.mode.alterations = Alterations(inside=inside, force_grad=force_grad)
    own = Diagnosis(Training(names), thread=LoopThread())
    recorder.context.observe(TimeLog(recorder.context, recorder.ops, own.training.unchecked))
    own.examine(recorder, FirstSteps(), *([Verifying()] if verify else []))
    return Trace(recorder.record, recorder.kept, _Open(recorder, memory, own, ends_diagnosis=True))


def trace_within(
    diagnosis: Diagnosis,
) -> "Trace":
    """A trace of every model, for a part of a program whose loop is followed for longer."""
    recorder, memory = _recorder(diagnosis.training.names, "**", "stats")
    recorder.context.observe(TimeLog(recorder.context, recorder.ops, diagnosis.training.unchecked))
    diagnosis.examine(recorder, FirstSteps())
    return Trace(recorder.record, recorder.kept, _Open(recorder, memory, diagnosis, ends_diagnosis=False))


def _recorder(names: Names, where: Where, keep: Keep) -> tuple[Recorder, MemoryLog]:
    """With the observers that only a trace which someone will read needs."""
    recorder = Recorder(names, where, keep)
    memory = MemoryLog(recorder.context, recorder.ops, out_of_memory_note)
    recorder.context.observe(Fingerprints(recorder.context), ShareLog(recorder.context), memory)
    return recorder, memory


class _Open(NamedTuple):
    """The parts of a trace that are there until it is closed."""

    recorder: Recorder
    memory: MemoryLog
    diagnosis: Diagnosis
    ends_diagnosis: bool

    def write_findings(self) -> None:
        self.recorder.record.findings = self.diagnosis.findings(with_depth=False)
        for what, why in self.diagnosis.training.unchecked.items():
            self.recorder.context.note(f"Not checked: {what}, since {why}.")


class Trace(Session, Displayed):
    """The calls, taps and backward passes that `trace` saw. It can be read while it is still open.

        t = gradtap.trace(model)  # or in a `with` block
        model(x).sum().backward()
        t.close()
        print(t)  # one row a call, then the findings
        t["fc"].grad_output

    Get one from `gradtap.trace`, or from `gradtap.load`, whose traces have statistics but no tensors.
    """

    __module__ = "gradtap"

    def __init__(
        self,
        record: TraceRecord,
        kept: KeptTensors | None,
        open: _Open | None = None,
        backward: int | None = None,
    ) -> None:
        self._record = record
        self._kept = kept
        self._open: _Open | None = open
        self._backward = backward
        self._addresses = Addresses(record, kept, backward)
        if open is not None:
            self._addresses.recorder = open.recorder
            _RECORDING.add(self)

    def _note_failure(self, error: BaseException) -> None:
        if self._open is not None:
            self._open.memory.explain(error)
            self._open.diagnosis.note_failure(error)

    def _close(self, *, failed: bool) -> None:
        open, self._open = self._open, None
        if open is None:
            return
        _RECORDING.discard(self)
        self._addresses.recorder = None
        open.recorder.close()
        try:
            open.memory.settle()
            if open.ends_diagnosis:
                open.diagnosis.close()
            open.write_findings()
            if not open.ends_diagnosis:
                open.diagnosis.settle()
            with _torch.unseen():
                warnings = omissions.review(open.recorder)
        finally:
            open.recorder.clear()
        if not failed:
            for warning in warnings:
                warn(warning)

    def _pass_numbers(self) -> list[int]:
        if self._backward is None:
            return list(range(len(self._record.passes)))
        return [self._backward]

    @property
    def calls(self) -> list[Call]:
        """A list of the selected calls, each a `Call`, in the order in which they began.

        >>> [call.address for call in t.calls]
        ['', 'fc', 'relu#0', 'relu#1']
        """
        return list(self._addresses.selected())

    @property
    def taps(self) -> dict[str, Tap]:
        """A dict of the tensors that `gradtap.tap` named, each a `Tap`. A name used twice gives "h#0" and "h#1".

        >>> t.taps["h"].grad
        """
        return self._addresses.taps()

    @property
    def passes(self) -> list["Trace"]:
        """A list with a `Trace` for each backward pass alone. Use it to read a call that several passes reached.

        >>> t.passes[1]["fc"].grad_output
        """
        return [Trace(self._record, self._kept, None, index) for index in self._pass_numbers()]

    @property
    def split(self) -> Split:
        """The parameters' gradient by sample or by term, as a `Split`. It needs `trace(split=...)`.

        >>> t.split.shares()

        Where several passes reached the parameters, read `t.passes[k].split`. If the pass could not be split, this
        raises a `GradtapError` that says why.
        """
        return only_split(self._record, self._pass_numbers(), self._kept.names if self._kept else None)

    def __iter__(self) -> Iterator[Call]:
        """Iterate over `calls`."""
        return iter(self.calls)

    def __contains__(self, address: str | nn.Module) -> bool:
        """Whether `t[address]` gives a call."""
        return self._addresses.has_call(address)

    def __getitem__(self, address: str | nn.Module) -> Call:
        """Return the `Call` at `address`, or raise a `GradtapError` that says why there is none.

        t["layer1.0"]  # a name from named_modules(); the root is ""
        t["7.mlp"]  # the end of a name, if only one ends so
        t["cell#2"]  # the third call of a module that ran several times
        t[model.fc]
        """
        return self._addresses.call_at(address)

    def _ipython_key_completions_(self) -> list[str]:
        return [call.address for call in self.calls]

    def explain(self, what: "Call | Tap | nn.Module | str | None" = None) -> str:
        """Tell, op by op, how the gradient went back through a call, or from the loss to a tap.

            print(t.explain("layer1.0"))

        Args:
            what: A `Call` or a `Tap` of this trace, or what `t[...]` takes. "" is the whole model, and "loss" all that
                lies outside it, unless a module or a tap has that name. The default is the whole pass.

        Returns:
            Text that gives each op's source line, the gradient's norm before and after it, and the reason.
        """
        from gradtap._output.terminal import Lines, Shown

        lines = Lines()
        self._write_explanation(lines, what)
        return Shown(lines)

    def _write_explanation(self, lines: "Lines", what: "Call | Tap | nn.Module | str | None") -> None:
        from gradtap._output.explanation import write_explanation

        record = self._record
        is_outside = what == "loss" and not any(call.name == "loss" for call in record.calls)
        if is_outside or what is None or (what == "" and record.passes and not self._addresses.has_root()):
            write_explanation(lines, record, "loss" if is_outside else None, self._pass_numbers())
            if not record.passes:
                lines.wrap("No backward pass has run in this trace.")
            return
        call = self._addresses.call_or_tap(what)
        numbers = self._pass_numbers()
        if call._backward is not None:  # the call came from one of `t.passes`
            numbers = [call._backward]
        inside = record.within(call._index)
        passes = [
            index
            for index in numbers
            if gradients.reached(record.passes[index], call._index)
            or any(step.sent and record.ops[step.op].call in inside for step in record.passes[index].steps)
        ]
        write_explanation(lines, record, call._index, passes)
        if not numbers:
            lines.wrap(f"No gradient reached {call.address!r}: no backward pass ran while the trace was open.")
        elif not passes:
            lines.wrap(f"No gradient reached {call.address!r}: {_why_unreached(call)}.")

    @property
    def findings(self) -> list[Finding]:
        """A list of what looks wrong, each a `Finding`, errors first. It is empty if all is well.

        >>> [(finding.kind, finding.where) for finding in t.findings]
        [('nonfinite', 'norm')]
        """
        if self._open is not None:
            self._open.write_findings()
        found = _findings_of(self._record)
        return [Finding(f) for f in found if self._backward is None or f.backward in (None, self._backward)]

    def assert_healthy(self) -> None:
        """Raise if any finding is an error, or if no backward pass ran; else return None. Warnings and notes pass.

            with gradtap.trace(model) as t:
                model(x).sum().backward()
            t.assert_healthy()

        The error is both a `GradtapError` and an `AssertionError`, and its message is those findings.
        """
        if not self._record.passes:
            raise Unhealthy("No backward pass ran in this trace, so nothing was checked.")
        errors = [finding for finding in self.findings if finding.severity == "error"]
        if errors:
            raise Unhealthy("\n\n".join(map(str, errors)))

    def rows(self) -> list[dict[str, Any]]:
        """Return the statistics of the gradients, as one plain dict for each gradient in each pass.

            pandas.DataFrame(t.rows())

        Any `GradScaler` factor is divided out. The keys are:

            name, address, key: The call and its tensor; for a parameter, its full name.
            kind: "grad_output", "grad_input", "tap" or "param_grad".
            backward: The number of the pass.
            numel, mean, var, norm, absmax: As the tensor methods give them in float64.
            zeros, nonfinite: Counts of entries.
            pass_norm: The norm of this pass's own share. For "param_grad" the other numbers are those of `.grad` after
                the pass, with what earlier passes left in it. None where the share is not known.
        """
        return gradients.rows(self._record, self._pass_numbers())

    def memory(self) -> MemoryRows:
        """Return a row for each storage that the graph held for the backward, parameters aside.

            print(t.memory())  # a table by line and by module
            sum(row["bytes"] for row in t.memory())

        A storage counts once, at the first op that saved it. The rows are plain dicts, in the order of the forward:

            address: The innermost call, or "loss" outside the model.
            op, file, line: The op that saved it, and where that is written.
            shape, dtype: Of the tensor that the op saved, which may be a view of a part of the storage.
            bytes: The size of the whole storage.
        """
        if self._open is not None:
            self._open.memory.settle()
        memory = self._record.memory
        if memory is None:
            raise GradtapError(
                "This trace has no record of memory: a watch or an older gradtap saved it. Trace the step again, "
                "with gradtap.trace or `gradtap run --save FILE`."
            )
        if self._backward is None:
            return MemoryRows(self._record, memory.saved)
        return MemoryRows(self._record, memory.of_pass(self._backward).saved, of_one_pass=True)

    def _complete_record(self) -> TraceRecord:
        """The record with its findings and sketches, which are computed only when they are needed."""
        record = self._record
        if self._open is not None:
            self._open.write_findings()
            self._open.memory.settle()
        if self._kept:
            _add_sketches(record, self._kept)
        if self._backward is None:
            return record
        findings = [
            msgspec.structs.replace(finding, backward=None)
            for finding in record.findings
            if finding.backward in (None, self._backward)
        ]
        memory = record.memory and record.memory.of_pass(self._backward)
        return msgspec.structs.replace(record, passes=[record.passes[self._backward]], findings=findings, memory=memory)

    def save(self, path: str | os.PathLike[str], *, source: bool = True) -> None:
        """Write the trace to a file, without its tensors. Returns None.

            t.save("step.html")  # a page for a browser
            t.save("step.json")  # for gradtap.load

        Args:
            path: The file to write. One that ends in ".html" gets the page, and any other gets JSON.
            source: False leaves out the text of your source lines, and your variables' names.
                File names and line numbers stay.
        """
        from gradtap._output.page import document

        if document.is_page(path):
            document.save(path, self._page(), source=source)
        else:
            traces.save_trace((self if source else self._without_source())._complete_record(), path)

    def _without_source(self) -> "Trace":
        from gradtap._analysis import sourceless

        return Trace(sourceless.trace(self._complete_record()), None)

    def _write_tables(self, lines: "Lines", most: int | None = _MOST_PASSES) -> None:
        from gradtap._output.split import write_split
        from gradtap._output.table import write_table

        numbers = self._pass_numbers()
        for passes in [[number] for number in numbers[:most]] or [[]]:
            write_table(lines, self._record, passes)
            for split in filter(None, (self._record.passes[number].split for number in passes)):
                write_split(lines, split, full=most is None)
        if most is not None and len(numbers) > most:
            lines.wrap(f"{count(len(numbers) - most, 'more pass')}: print t.passes[k] to see one.")
            lines.blank()

    def _write_notes(self, lines: "Lines") -> None:
        for note in self._record.notes:
            lines.wrap(("Note: ", "bold"), note)
        if not self._record.passes and not self._record.notes:
            lines.wrap("No backward pass has run in this trace.")
        lines.blank()

    def _write_findings(self, lines: "Lines") -> None:
        from gradtap._output.findings import write_findings

        findings = self.findings
        if findings or self._record.passes:
            write_findings(lines, [finding._record for finding in findings])

    def _lines(self) -> "Lines":
        from gradtap._output.terminal import Lines

        lines = Lines()
        self._write_tables(lines)
        self._write_notes(lines)
        self._write_findings(lines)
        return lines

    def _for_page(self) -> tuple[TraceRecord, list[FindingRecord]]:
        record = self._complete_record()
        return record, _findings_of(record)

    def _page(self) -> dict[str, Any]:
        from gradtap._output.page import document

        return document.of_traces([self._for_page()])


def _findings_of(record: TraceRecord) -> list[FindingRecord]:
    """A finding's `where` is "loss" outside the model, but a module may have that name too."""
    found = of_trace(record)
    named_so = {index for index, call in enumerate(record.calls) if call.name == "loss"}
    lines = {op.site for op in record.ops if op.call in named_so} if named_so else set()
    return [msgspec.structs.replace(each, in_module=True) if each.site in lines else each for each in found]


def _add_sketches(record: TraceRecord, kept: KeptTensors) -> None:
    with _torch.unseen():
        for (index, call, side, key), tensor in kept.gradients.items():
            backward = record.passes[index]
            for gradient in backward.gradients[call]:
                if (gradient.side, gradient.key) == (side, key) and not gradient.sketch:
                    gradient.sketch = [number / backward.loss_scale for number in sketch(tensor)]


def _why_unreached(call: TracedCall) -> str:
    record = call._record
    if record.no_grad:
        return "it ran under torch.no_grad()"
    if "output" not in record.closed and not any(entry.requires_grad for entry in record.outputs):
        return "nothing that it computes from requires a gradient. To see one all the same, pass force_grad=True"
    if call._pass() is not None:
        return "autograd skipped it, or the backward raised before it"
    return "the loss does not depend on it, or the graph was cut after it"
