"""What a forward depends on besides its arguments and parameters, kept so that it can be run again."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy
import torch
from torch import Tensor, nn

from gradtap import _torch

_LARGE = 1 << 16


def swap(module: nn.Module | None, tensors: Mapping[int, Tensor]) -> Callable[[], None]:
    """Put other tensors in place of some parameters and buffers, by id, wherever they are tied. Returns the undoing."""
    tables = [
        table
        for member in (module.modules() if module is not None and tensors else ())
        for table in _torch.own_tensors(member)
    ]
    old = [(table, key, tensor) for table in tables for key, tensor in table.items() if id(tensor) in tensors]
    for table, key, tensor in old:
        table[key] = tensors[id(tensor)]

    def undo() -> None:
        for table, key, tensor in old:
            table[key] = tensor

    return undo


@contextlib.contextmanager
def using(module: nn.Module | None, tensors: Mapping[int, Tensor]) -> Iterator[None]:
    undo = swap(module, tensors)
    try:
        yield
    finally:
        undo()


class RandomState:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.cpu = torch.get_rng_state()
        self._python, self._numpy = random.getstate(), numpy.random.get_state()
        accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        self.others = {device: torch.get_device_module(device).get_rng_state(device) for device in accelerators}

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        for device, state in self.others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        now = RandomState(self.others)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Conditions:
    """The random state, the autocast setting, and a module's training flags and buffers, as they are now.

    Without `copy_large`, large buffers (masks and tables, which seldom change) are taken as they are at the rerun.
    """

    def __init__(self, module: nn.Module | None, tensors: Iterable[Tensor], *, copy_large: bool = True) -> None:
        members = self.members = [] if module is None else _torch.members(module)
        first = [next(module.parameters(), None)] if module is not None else []
        devices = {tensor.device for tensor in (*tensors, *first) if tensor is not None}
        self.random = RandomState(devices)
        kinds = {"cpu", *(device.type for device in devices if torch.amp.is_autocast_available(device.type))}
        self.autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._training = [(member, member.training) for member in members]
        tables = [_torch.own_tensors(member)[1] for member in members]
        self._buffers = [
            (table, key, buffer.detach().clone() if copy_large or buffer.numel() <= _LARGE else buffer)
            for table in tables
            if table
            for key, buffer in table.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """What runs inside changes none of them for good."""
        training = [(member, member.training) for member, _ in self._training]
        buffers = [(table, key, table.get(key)) for table, key, _ in self._buffers]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.random.again())
            for kind, dtype, enabled in self.autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            try:
                for member, was_training in self._training:
                    member.training = was_training
                for table, key, buffer in self._buffers:
                    table[key] = buffer.detach().clone()
                yield
            finally:
                for member, is_training in training:
                    member.training = is_training
                for table, key, current in buffers:
                    table[key] = current
