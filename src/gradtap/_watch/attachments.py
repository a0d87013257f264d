"""Keeps a watch's hooks on the model's modules and parameters, as those come and go."""

import contextlib
import itertools
import weakref
from collections.abc import Collection
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradtap import _torch
from gradtap._calls import feeds
from gradtap._calls.feeds import Args
from gradtap._watch.module_watch import ModuleWatch
from gradtap._watch.weights import Weights

if TYPE_CHECKING:
    from gradtap._watch.follower import Follower

_HOOK_KEYS = itertools.count(-1, -1)  # torch counts upwards


class Attachments:
    def __init__(self, follower: "Follower") -> None:
        self.compiled = False  # whether any of the model is, so that a sampler's mode would cost another graph
        self._follower, self._names = follower, follower.names
        self._hook_key = next(_HOOK_KEYS)
        self._modules: weakref.WeakKeyDictionary[nn.Module, ModuleWatch] = weakref.WeakKeyDictionary()
        self._outermost: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # with their wrappers
        self._listening: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._weights: Weights | None = None
        self._resting = self._stale_code = False
        self._discovering = contextlib.ExitStack()

    def attach(self) -> None:
        self._attach_new(self._names.roots().values())
        self._listen_to(self._follower.find_parameters())
        if self._names.open_ended:
            self._discovering.enter_context(feeds.every_module(self._discover))
        _torch.forget_compiled()

    def detach(self) -> None:
        self._discovering.close()
        for watched in list(self._modules.values()):
            watched.remove()
        self._modules.clear()
        self._listen_to({})
        self.forget_weights()

    # Modules

    def look_again(self) -> None:
        """For layers that were attached or replaced."""
        self._names.refresh()
        self._attach_new([])
        self.forget_weights()

    def look_for_compiled(self) -> None:
        self.compiled = self.compiled or _torch.in_compiled_code() or any(map(_torch.is_compiled, self._modules))

    def _attach_new(self, given: Collection[nn.Module]) -> None:
        self._outermost.update(given)
        self.compiled = self.compiled or any(_torch.is_compiled(m) for root in given for m in _torch.members(root))
        follower, roots = self._follower, set(self._names.roots())
        for name, module in self._names.modules():
            if module not in self._modules and not isinstance(module, torch.jit.ScriptModule):
                selected = bool(follower.selector.terms_for(name, module))
                watched = ModuleWatch(module, name, follower, self._hook_key, selected=selected, root=name in roots)
                self._modules[module] = watched
                watched.rest(self._resting and not given)

    def _discover(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        """With no model given, the outermost modules that have parameters are it."""
        if module not in self._modules and self._follower.running.innermost() is None:
            self._follower.safely(self._adopt, module, args, frame)

    def _adopt(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        inner = _torch.unwrapped_module(module)
        if inner in self._modules or self._follower.is_paused() or next(inner.parameters(), None) is None:
            return
        self._names.of(inner, inside=False)
        self._attach_new([module])
        self.forget_weights()
        if inner is module and module in self._modules:  # torch has listed this call's pre-hooks already
            self._modules[module].enter(module, args, _torch.hook_kwargs(frame), frame)

    def rest(self, resting: bool) -> None:
        """Take the inner modules' hooks off, or put them back."""
        if resting != self._resting and len(self._follower.running.calls) <= 1:
            self._resting = resting
            for watched in self._modules.values():
                watched.rest(resting)
            self._stale_code = self.compiled and not resting

    def refresh_compiled(self) -> None:
        """Code that was compiled while the hooks rested would never run them."""
        if self.compiled and _torch.graph_task() == -1 and (self._resting or self._stale_code):
            self.rest(False)
            self._stale_code = False
            _torch.forget_compiled()

    # Parameters

    def weights(self) -> Weights:
        if self._weights is None:
            self._weights = Weights(self._names, self._follower.find_parameters(), self._outermost)
            self._listen_to(self._weights.parameters)
        return self._weights

    def forget_weights(self) -> None:
        self._weights = None

    def _listen_to(self, parameters: dict[str, Tensor]) -> None:
        """A backward may reach parameters through no module, as a regulariser's does."""
        wanted = {id(p): p for p in parameters.values() if p.requires_grad and not nn.parameter.is_lazy(p)}
        for key in self._listening.keys() - wanted.keys():
            self._listening.pop(key)[1].remove()
        for key in wanted.keys() - self._listening.keys():
            handle = wanted[key].register_post_accumulate_grad_hook(self._follower.accumulated)
            self._listening[key] = (wanted[key], handle)
