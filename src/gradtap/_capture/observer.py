"""What the capture tells those who follow it. Each method runs inside `_torch.unseen`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from gradtap._capture.graph import Application, Node, OpenCall, Port, Scope
from gradtap._ops.event import OpEvent

if TYPE_CHECKING:
    from gradtap._capture.backward import Backward
    from gradtap._capture.results import Results, Share


class Observer:
    op_kinds: ClassVar[frozenset[str] | None] = None  # the kinds of op that it must be told of; None for all

    # Calls

    def call_entered(self, scope: Scope, call: OpenCall, arguments: Mapping[str, Any]) -> None:
        """A call is on record, and the ports of its inputs are open. A recomputation tells of it again."""

    def call_left(self, scope: Scope, call: OpenCall, result: object, outputs: dict[str, Tensor]) -> None:
        """A selected call has ended, and the ports of its outputs are open."""

    def tapped(self, scope: Scope, call: int, tensor: Tensor) -> None:
        """A tap is on record."""

    # Ops

    def before(self, scope: Scope, event: OpEvent) -> None:
        """A torch function is about to run."""

    def nodes_made(self, scope: Scope, event: OpEvent, start: int, end: int) -> None:
        """It has made the nodes with these sequence numbers."""

    def after(self, scope: Scope, event: OpEvent) -> None:
        """It has run."""

    def op_raised(self, scope: Scope, event: OpEvent, error: Exception) -> None:
        """It has raised, and the error is on its way to the program."""

    def queried(self, scope: Scope, kind: str, args: tuple[Any, ...]) -> None:
        """One of `kinds.NOTED_QUERIES` is about to run. It reads no value, so it is no op. This is not in `unseen`."""

    def function_applied(self, scope: Scope, application: Application, args: tuple[Any, ...]) -> None:
        """A custom Function's forward has begun, and has not yet changed a tensor."""

    # Passes

    def before_backward(self, scope: Scope, backward: "Backward") -> None:
        """The graph has been walked, and the engine is about to run. Nested backward calls come here too."""

    def node_derived(self, backward: "Backward", new: Node, source: Node) -> None:
        """Under `create_graph`, the backward of `source` has made a node."""

    def port_filled(self, results: "Results", port: Port, share: "Share") -> None:
        """A port has its sum. Nested backward calls may each bring one."""

    def port_unknown(self, results: "Results", port: Port, reason: str) -> None:
        """A port's gradient can't be known."""

    def pass_ended(self, results: "Results", error: BaseException | None) -> None:
        """The outermost backward call of a pass has ended."""

    def after_backward(self, backward: "Backward", error: BaseException | None) -> None:
        """The engine has returned or raised, and the pass's record is complete if this call was its last."""
