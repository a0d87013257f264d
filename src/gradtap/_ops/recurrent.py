"""The fused recurrent layers and cells, written out step by step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradtap._ops.parts import PLAIN, Parts
from gradtap._torch import Args, Kwargs

Hidden = list[Tensor]  # the hidden state, and an LSTM's cell state
Cell = Callable[[Tensor, Tensor, Hidden], Hidden]  # from the projections of the input and of the hidden state


def _lstm(x: Tensor, h: Tensor, state: Hidden) -> Hidden:
    admit, retain, candidate, emit = (x + h).chunk(4, -1)
    cell = retain.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru(x: Tensor, h: Tensor, state: Hidden) -> Hidden:
    x_reset, x_retain, x_new = x.chunk(3, -1)
    h_reset, h_retain, h_new = h.chunk(3, -1)
    reset, retain = (x_reset + h_reset).sigmoid(), (x_retain + h_retain).sigmoid()
    return [(1 - retain) * (x_new + reset * h_new).tanh() + retain * state[0]]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, state: [(x + h).tanh()],
    "rnn_relu": lambda x, h, state: [(x + h).relu()],
}


def _as_hidden(hx: Tensor | Sequence[Tensor]) -> Hidden:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _step(kind: str, x: Tensor, hx: Tensor | Sequence[Tensor], *params: Any) -> Tensor | tuple[Tensor, ...]:
    w_ih, w_hh, b_ih, b_hh = params
    state = _as_hidden(hx)
    state = _CELLS[kind](F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if len(state) == 1 else tuple(state)


def _cell(kind: str, args: Kwargs, parts: Parts = PLAIN) -> Tensor | tuple[Tensor, ...]:
    return _step(kind, *(args[name] for name in ("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")))


def _sweep(
    kind: str, steps: Sequence[Tensor], state: Hidden, params: Sequence[Tensor], biased: bool, parts: Parts
) -> tuple[list[Tensor], Hidden]:
    """One layer in one direction. In a packed sequence a step has only the first few samples."""
    cell = getattr(torch, f"{kind}_cell")
    biases = params[2:4] if biased else (None, None)
    outputs = []
    for x in steps:
        count = len(x)
        some_ended = count != len(state[0])
        active = [part[:count] for part in state] if some_ended else state
        args: Args = (x, active[0] if len(active) == 1 else tuple(active), *params[:2], *biases)
        new = _as_hidden(parts.fused(cell, args, functools.partial(_step, kind, *args)))
        if len(params) % 2:  # an LSTM's projection
            new[0] = F.linear(new[0], params[-1])
        outputs.append(new[0])
        if some_ended:
            new = [torch.cat([head, old[count:]]) for head, old in zip(new, state, strict=True)]
        state = new
    return outputs, state


def _layers(kind: str, args: Kwargs, parts: Parts = PLAIN) -> tuple[Tensor, ...]:
    x, *rest = args.values()  # by position: the packed overload has as many arguments as the padded one
    packed = isinstance(rest[0], Tensor) and not rest[0].is_floating_point()
    if packed:
        batch_sizes, *rest = rest
        time_axis, steps = 0, list(x.split(batch_sizes.tolist()))
    else:
        *rest, batch_first = rest
        time_axis = int(batch_first)
        steps = list(x.unbind(time_axis))
    hx, params, biased, layers, dropout, training, both_ways = rest
    directions = (1, -1) if both_ways else (1,)
    initial = _as_hidden(hx)
    each = len(params) // len(initial[0])
    finals: list[Hidden] = []
    for layer in range(layers):
        if layer and dropout and training:
            # In one piece, as the fused op draws its mask.
            steps = list(F.dropout(torch.cat(steps), dropout).split([len(part) for part in steps]))
        halves = []
        for order in directions:
            at = len(finals)
            own = params[at * each : (at + 1) * each]
            outputs, state = _sweep(kind, steps[::order], [part[at] for part in initial], own, biased, parts)
            halves.append(outputs[::order])
            finals.append(state)
        steps = halves[0]
        if both_ways:
            steps = [torch.cat(pair, -1) for pair in zip(*halves, strict=True)]
    output = torch.cat(steps) if packed else torch.stack(steps, time_axis)
    return output, *(torch.stack(states) for states in zip(*finals, strict=True))


OPENERS: dict[str, Callable[..., object]] = {
    **{kind: functools.partial(_layers, kind) for kind in _CELLS},
    **{f"{kind}_cell": functools.partial(_cell, kind) for kind in _CELLS},
}
