"""What gradtap relies on in PyTorch beyond its public interface. On a new release, these say what has changed."""

import contextlib
import functools
import sys

import pytest
import torch
from helpers import leaf
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gradtap import GradtapError, _torch
from gradtap._calls import loop
from gradtap._torch import internals


class Seen(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def in_backward(probe, run=lambda loss, x: loss.backward()):
    """What `probe` gives when it is called from a hook."""
    x, found = leaf(2), []
    y = x * 2
    y.register_hook(lambda grad: found.append(probe()))
    run(y.sum(), x)
    return found[0]


def probed(probe, found):
    class Probed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            found.append(probe())
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    return Probed


# What the graph holds


def test_a_write_to_a_view_hides_its_node_and_a_number_is_saved_as_a_tensor():
    base = leaf(4) * 2.5
    node = base.grad_fn
    assert (len(_torch.saved_tensors(node)), _torch.held_by(node, may_be_packed=False)) == (1, [])
    base[1:].sin_()
    assert _torch.is_write_to_view(base.grad_fn)
    assert _torch.saved_tensors(base.grad_fn) == []


def test_a_running_checkpoint_shows_its_inputs_and_its_hook():
    x, found = leaf(2), []

    def inside(h):
        (running,) = _torch.running_checkpoints(sys._getframe())
        node = running.input_node()
        found.extend(running.inputs() if node is None else _torch.saved_tensors(node)[1:])
        assert _torch.is_of_checkpointing(_torch.pack_hook())
        return h.sin()

    checkpoint(inside, x, use_reentrant=False)
    assert [tensor.data_ptr() for tensor in found] == [x.data_ptr()]
    assert _torch.pack_hook() is None


# Names


@pytest.mark.parametrize("path", sorted(set(_torch.PRIVATE_NAMES)))
def test_each_private_name_exists(path):
    assert callable(functools.reduce(getattr, path.split("."), torch))


@pytest.mark.parametrize("path", ["_C._gone", "_gone.deeper"])
def test_a_missing_name_is_a_clear_error_once_it_is_used(path, monkeypatch):
    monkeypatch.setattr(internals, "PRIVATE_NAMES", [])
    stand_in = internals.private(path)
    with pytest.raises(GradtapError, match=f"gradtap needs torch.{path}, which PyTorch .* does not have"):
        stand_in(1, two=2)


# The engine


def test_nodes_are_numbered_in_the_order_they_are_made():
    x, start = leaf(2), _torch.next_sequence_number()
    first, second = x * 2, x.sin()
    assert [_torch.sequence_number(y.grad_fn) for y in (first, second)] == [start, start + 1]
    assert _torch.next_sequence_number() == start + 2
    assert _torch.sequence_number(first.grad_fn.next_functions[0][0]) > 2**62


def test_each_backward_has_a_number_and_says_whether_it_keeps_the_graph():
    assert _torch.graph_task() == -1
    assert 0 <= in_backward(_torch.graph_task) < in_backward(_torch.graph_task)
    assert not in_backward(_torch.keeps_graph)
    assert in_backward(_torch.keeps_graph, lambda loss, x: loss.backward(retain_graph=True))


def test_a_queued_callback_runs_after_the_last_accumulation_unless_the_backward_raises():
    x, found = leaf(2), []
    y = x * 2
    y.register_hook(lambda grad: _torch.after_backward(lambda: found.append(x.grad.tolist())))
    y.sum().backward(retain_graph=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    assert found == [[2, 2]]


def test_the_running_backward_is_on_the_stack_with_its_roots():
    loop.follow_passes()
    assert _torch.running_pass() is None
    assert _torch.name_of(in_backward(_torch.running_pass).roots[0].grad_fn) == "sum"
    with torch.autograd.set_multithreading_enabled(False):  # a device's thread has no such frame
        assert in_backward(lambda: any(map(_torch.is_engine_frame, _torch.frames(sys._getframe()))))


def test_the_engine_restores_the_stack_of_modes_after_each_node():
    x, mode = leaf(2), Seen()
    y = x * 2
    y.grad_fn.register_prehook(lambda grads: _torch.push_mode(mode))
    y.sum().backward()
    assert _torch.remove_mode(mode) is None


# Nodes


def test_kinds_of_node():
    x, function = leaf(2), probed(int, [])
    custom, product = function.apply(x, 2), x * 2
    assert (_torch.function_of(custom.grad_fn), _torch.function_of(product.grad_fn)) == (function, None)
    assert _torch.leaf_of(product.grad_fn.next_functions[0][0]) is x
    assert _torch.leaf_of(product.grad_fn) is None
    assert _torch.is_cast(x.half().grad_fn)
    assert _torch.is_checkpoint(_torch.function_of(checkpoint(torch.sin, x, use_reentrant=True).grad_fn))
    product[0] = 1
    assert [_torch.name_of(y.grad_fn) for y in (x * 2, x.log_softmax(0), product)] == [
        "mul",
        "log_softmax",
        "copy_slices",
    ]


def test_a_nodes_metadata_outlives_its_python_object():
    y = leaf(2) * 2
    y.grad_fn.metadata["key"] = 1
    assert y.sin().grad_fn.next_functions[0][0].metadata == {"key": 1}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="there they can only be unpacked")
def test_saved_tensors_are_read_with_no_version_check_and_no_unpacking():
    h = leaf(2) * 2
    y = h.sin()
    h.mul_(2)
    assert [_torch.memory(saved) for saved in _torch.saved_tensors(y.grad_fn)] == [_torch.memory(h)]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: "packed", lambda packed: 1 / 0):
        y = h.sin()
    assert _torch.saved_tensors(y.grad_fn) == []
    y = leaf().exp()
    y.backward()
    assert _torch.saved_tensors(y.grad_fn) == []


def test_autocast_casts_a_leaf_once_for_all_its_uses():
    weight = leaf(2, 2)
    assert not _torch.any_autocast()
    with torch.autocast("cpu"):
        assert _torch.any_autocast()
        first, second = (torch.mm(weight, torch.ones(2, 2)).grad_fn.next_functions[0][0] for _ in range(2))
    assert first is second
    assert _torch.is_cast(first)


# Custom Functions and checkpoints


def test_a_functions_forward_is_told_from_no_grad():
    found = []
    probed(_torch.in_function_forward, found).apply(leaf(2), 2)
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with mode():
            found.append(_torch.in_function_forward())
    assert found == [True, False, False, False]


def test_a_running_forward_gives_its_function_arguments_and_node():
    def probe():
        ((time, frame),) = _torch.applying(sys._getframe())
        return time, *_torch.applied(frame)

    class WithSetup(torch.autograd.Function):
        @staticmethod
        def forward(x, factor):
            found.append(probe())
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    x, found = leaf(2), []
    for function in (probed(probe, found), WithSetup):
        y = function.apply(x, 3)
        time, seen, arguments = found.pop()
        assert (time, seen, arguments[1]) == (_torch.sequence_number(y.grad_fn), function, 3)
        assert arguments[0] is x


def test_one_nodes_backward_can_be_wrapped():
    entered = []
    y = probed(int, []).apply(leaf(2), 2)
    _torch.wrap_backward(y.grad_fn, "mark", lambda: contextlib.nullcontext(entered.append(1)))
    y.sum().backward()
    assert entered == [1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_recognised_and_its_recomputation_can_be_wrapped(reentrant):
    log = []

    def part(x):
        log.append((_torch.may_be_recomputed(), _torch.in_recomputation()))
        if len(log) == 1:
            assert _torch.saves_through_hooks() != reentrant
            assert _torch.wrap_recomputations(sys._getframe(), "mark", lambda: contextlib.nullcontext(log.append("in")))
        return x.sin()

    assert not _torch.may_be_recomputed()
    checkpoint(part, leaf(2), use_reentrant=reentrant).sum().backward()
    assert log == [(True, False), "in", (not reentrant, not reentrant)]


def test_what_is_saved_directly_does_not_count_for_a_checkpoint():
    runs, x = [], leaf(2)

    def part(x):
        if not runs:
            with _torch.saving_directly():
                runs.append(x.exp())
        return x.sin()

    checkpoint(part, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.cos())


# Modes


def test_unseen_code_meets_no_mode_autocast_or_autograd():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    x = leaf(2, 2)
    with torch.autocast("cpu"), Refusing(), Seen() as seen:
        with _torch.unseen():
            y = x @ x
        with _torch.unseen(grad=True):
            z = x @ x
        assert torch.is_grad_enabled()
        assert _torch.any_autocast()
    assert (seen.names, y.dtype, y.requires_grad, z.requires_grad) == ([], torch.float32, False, True)


def test_a_mode_goes_under_users_modes_and_above_the_default_device():
    ours, x = Seen(), leaf(2)
    with torch.device("cpu"):
        with Seen():
            _torch.push_mode_low(ours, lowest=True)
        x.sin()
        with Seen():
            assert _torch.remove_mode(ours) == 2
    assert ours.names == ["sin"]


def test_a_mode_sees_values_leave_the_graph_and_the_backward_start():
    x = leaf()
    with Seen() as seen:
        x.detach().numpy(), x.data, x.item(), x.tolist()
        with torch.no_grad():
            pass
        x.backward()
    assert {"detach", "numpy", "__get__", "item", "tolist", "_set_grad_enabled", "backward"} <= set(seen.names)


# Tensors


def test_views_share_their_base_version_and_memory():
    whole = torch.zeros(4)
    part = whole[1:].view(3, 1)
    whole.add_(1)
    whole.data.add_(1)  # which the version misses
    assert _torch.base(part) is whole
    assert (_torch.base(whole), _torch.version(part)) == (None, 1)
    assert _torch.memory(part) == _torch.memory(whole) != _torch.memory(whole.clone())
    assert part.untyped_storage() is whole.untyped_storage()
    with torch.inference_mode():
        assert _torch.version(torch.zeros(1)) == 0


def test_a_tensors_hooks_can_be_told():
    x = leaf(2)
    assert (_torch.has_hooks(x), _torch.has_accumulate_hooks(x)) == (False, False)
    x.register_hook(print), x.register_post_accumulate_grad_hook(print)
    assert (_torch.has_hooks(x), _torch.has_accumulate_hooks(x)) == (True, True)


def test_tensors_under_transforms():
    x = leaf(3, 2)

    def row(wrapped):
        assert all([_torch.in_transform(), _torch.is_functorch(wrapped), _torch.needs_grad(wrapped)])
        assert not _torch.is_ordinary(wrapped)
        assert (_torch.memory(wrapped), _torch.version(wrapped)) == (_torch.memory(x), 0)
        return wrapped

    torch.vmap(row)(x)
    assert not _torch.in_transform()
    found, y = [], x * 2
    y.register_hook(lambda grad: found.append(_torch.is_functorch(grad)))
    torch.autograd.grad(y, x, torch.ones(5, 3, 2), is_grads_batched=True)
    assert found == [True]


def test_a_dtensor_has_a_local_part(process_group):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    part = torch.ones(2)
    whole = DTensor.from_local(part, init_device_mesh("cpu", (1,)), [Shard(0)])
    assert (_torch.is_dtensor(whole), _torch.is_dtensor(part)) == (True, False)
    assert _torch.memory(_torch.local(whole)) == _torch.memory(part)


def test_a_node_can_be_run_by_hand_with_no_hook_and_freed_by_hand():
    x, fired = leaf(2), []
    y = x.sin()
    y.grad_fn.register_prehook(fired.append)
    (sent,) = _torch.call_node(y.grad_fn, [torch.ones_like(y)])
    assert torch.equal(sent, x.cos())
    assert (fired, x.grad) == ([], None)
    assert (_torch.output_shape(y.grad_fn, 0), _torch.output_dtypes(y.grad_fn)) == (y.shape, [y.dtype])
    _torch.release_saved(y.grad_fn)
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


@pytest.mark.parametrize("target", [torch.tensor([0, 1]), torch.eye(2, dtype=torch.float64)], ids=["classes", "soft"])
def test_a_loss_keeps_its_target_where_it_can_be_read_with_no_hook(target):
    def targets():
        loss = torch.nn.functional.cross_entropy(leaf(2, 2).double(), target)
        return [
            found.tolist() for node in _torch.walk([loss.grad_fn]) if (found := _torch.saved_target(node)) is not None
        ]

    assert targets() == [target.tolist()] * _torch.READS_RAW
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, pytest.fail):
        assert targets() == []
