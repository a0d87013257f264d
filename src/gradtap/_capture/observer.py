"""What the recorder tells those who follow it. Each method runs inside `_torch.unseen`."""

from typing import TYPE_CHECKING, Any

from gradtap._capture.graph import Application, Scope
from gradtap._ops.event import OpEvent

if TYPE_CHECKING:
    from gradtap._capture.backward import Backward


class Observer:
    def before(self, scope: Scope, event: OpEvent) -> None:
        """A torch function is about to run."""

    def after(self, scope: Scope, event: OpEvent) -> None:
        """A torch function has run."""

    def function_applied(self, scope: Scope, application: Application, function: Any, args: tuple[Any, ...]) -> None:
        """A custom Function's forward has begun, and has not yet changed a tensor."""

    def before_backward(self, scope: Scope, backward: "Backward") -> None:
        """The graph has been walked, and the engine is about to run."""

    def after_backward(self, backward: "Backward", error: BaseException | None) -> None:
        """The engine has returned or raised."""
