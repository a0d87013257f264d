"""What a trace did not see, and why: the notes and warnings that it ends with."""

import torch
from torch import nn

from gradtap import _torch
from gradtap._capture.recorder import Recorder
from gradtap._errors import listed
from gradtap._ops.opened import IN_PARTS

_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict)
_REPLICAS = (
    "nn.DataParallel runs copies of the model on other threads, which a trace can't follow: only the parameters' "
    "gradients are seen. Trace its .module on one device. For the transformers Trainer, set CUDA_VISIBLE_DEVICES=0."
)


def review(recorder: Recorder) -> list[str]:
    """Complete the record's notes, and return those that deserve a warning."""
    bypassed = _bypassed(recorder)
    recorder.record.idle = idle(recorder)
    if bypassed and not recorder.saw_replicas:
        name, reason = next(iter(bypassed.items()))
        others = f" The same holds for {len(bypassed) - 1} more." if len(bypassed) > 1 else ""
        recorder.context.note(f"{name or 'The model'!r} never ran as a module: {reason}{others}")
    warnings = _about_scripted(recorder.calls.scripted) + _about_nothing_seen(recorder, bypassed)
    if recorder.saw_replicas:  # which is why the model seems not to have run
        warnings = [_REPLICAS]
    for warning in warnings:
        recorder.context.note(warning)
    return warnings


def _about_scripted(names: list[str]) -> list[str]:
    if not names:
        return []
    return [
        f"{listed(names)} is a scripted module, whose insides run outside Python: its own gradients are traced, but "
        "not its submodules or source lines. Trace the model before torch.jit.script or torch.jit.trace to see them."
    ]


def _about_nothing_seen(recorder: Recorder, bypassed: dict[str, str]) -> list[str]:
    context, record = recorder.context, recorder.record
    if recorder.capture.skipped_without_grad and not record.calls:
        return [
            "The model ran under torch.no_grad() or inference mode, so it built no graph and has no gradients to "
            "trace. Run it with gradients enabled, or pass keep='all' to record forward values alone."
        ]
    if not record.passes and recorder.kept.keep != "all":
        return [
            "No backward pass ran while the trace was open, so there are no gradients. Call loss.backward() "
            "inside the block and on its thread, or pass keep='all' to record forward values alone."
        ]
    if not context.selector.everything:
        return context.selector.complaints(bypassed, recorder.ops.fused, can_open=IN_PARTS.keys())
    if context.names.aliases and not record.calls and not bypassed:
        return [
            "The model did not run while the trace was open. Put the forward inside the block too, and check "
            "that it is this model that runs, not a copy."
        ]
    return []


def idle(recorder: Recorder) -> dict[str, str]:
    """The modules with no call, and why."""
    bypassed = _bypassed(recorder)
    called = set(map(id, recorder.context.targets.values()))
    return {
        name: bypassed.get(name) or _why_idle(module, recorder.capture.ran)
        for name, module in recorder.context.names.modules()
        if id(module) not in called
    }


def _why_idle(module: nn.Module, ran: set[int]) -> str:
    if id(module) in ran:
        return "it ran only under torch.no_grad(), which builds no graph."
    if isinstance(module, torch.jit.ScriptModule):
        return "it is inside a scripted module, which runs outside Python. Trace the model before scripting it."
    if isinstance(module, (nn.ModuleList, nn.ModuleDict, *_PARAMETER_CONTAINERS)):
        return "it is only a container; its members are the ones that are called."
    return "no forward that ran while the trace was open called it."


def _bypassed(recorder: Recorder) -> dict[str, str]:
    """The modules that did work without being called, and how."""
    context = recorder.context
    users = {slot: op for op, operands in recorder.ops.operands.items() for slot in operands if slot.node is None}
    found = {}
    for name, module in context.names.modules():
        if id(module) in recorder.capture.ran or isinstance(module, _PARAMETER_CONTAINERS):
            continue
        slots = [context.graph.leaves.get(parameter) for parameter in _torch.own_parameters(module).values()]
        ops = [recorder.record.ops[users[slot]] for slot in slots if slot in users and not slot.ports]
        if id(module) in recorder.ops.called_directly:
            found[name] = "its .forward() was called directly, which skips all hooks. Call module(x) instead."
        elif ops:
            at = f" at {ops[0].site.label}" if ops[0].site else ""
            found[name] = f"its parameters went straight to {ops[0].name}{at}. They still have rows."
    return found
