"""Runs each call of `backward` or `grad` under observation, and decides which of them make one pass."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from gradtap import _torch
from gradtap._calls import loop
from gradtap._capture.backward import Backward
from gradtap._capture.context import Context
from gradtap._capture.graph import Scope
from gradtap._capture.request import Request, retaining
from gradtap._capture.results import Results
from gradtap._capture.wiring import Wiring
from gradtap._records import PassRecord


class Passes:
    def __init__(self, context: Context, mode: TorchFunctionMode) -> None:
        self._context = context
        self._mode = mode
        self.running: list[Results] = []  # outermost first

    def run(self, scope: Scope, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        request = Request.of(function, args, kwargs)
        if request.batched:
            context.note("A backward with is_grads_batched=True (as in a vectorised Jacobian) was not traced.")
            return function(*args, **kwargs)
        with _torch.no_collections, context.own_work():
            backward = self._begin(scope, request)
        if not context.active:
            return function(*args, **kwargs)
        if backward.keeps_graph:
            args, kwargs = retaining(function, args, kwargs)
        with loop.pass_ends_after():
            self.running.append(backward.results)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self._end(backward, error)
                raise
            if isinstance(result, tuple):
                backward.returned = result
            self._end(backward, None)
            return result

    def _begin(self, scope: Scope, request: Request) -> Backward:
        context = self._context
        wiring = Wiring(context, scope, request)
        is_nested = self._continues_pass(scope, request, wiring)
        if is_nested:
            results = self.running[-1]
        else:
            results = Results(context, PassRecord(None, request.function, request.targets is not None))
        backward = Backward(context, self._mode, request, wiring, results, is_nested=is_nested)
        for observer in context.observers:
            observer.before_backward(scope, backward)
        backward.attach()
        return backward

    def _end(self, backward: Backward, error: BaseException | None) -> None:
        context, results = self._context, backward.results
        self.running.remove(results)
        if error is not None:
            results.record.error = f"{type(error).__name__}: {str(error).strip()[:300]}"
        with context.own_work():
            backward.detach(failed=error is not None)
            if not context.active:
                return
            if not backward.is_nested:
                results.finish()
                for observer in context.observers:
                    observer.pass_ended(results, error)
            for observer in context.observers:
                observer.after_backward(backward, error)

    def _continues_pass(self, scope: Scope, request: Request, wiring: Wiring) -> bool:
        """A backward inside a custom backward is part of the outer pass, unless its gradients are only looked at."""
        if scope.function is None or not self.running:
            return False
        if request.function == "backward":
            return True
        recomputed = all(wire.slot.node is not None and wire.slot.node.scope is scope for wire, _ in wiring.seeds)
        return recomputed and self.running[-1].settled.isdisjoint(wiring.routes)
