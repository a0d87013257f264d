import ctypes
import math
import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradtap import _torch
from gradtap._measure import moments

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the kernel needs a C compiler")


@given(st.integers(1, 2200), st.integers(0, 3), st.integers(1, 13), st.booleans())
def test_any_length_and_alignment_matches_float64(numel, offset, stride, subtracts):
    tensor, base = torch.randn(2, numel + offset).round(decimals=1)[:, offset:]  # with zeros of both signs
    found = moments.of(tensor, base if subtracts else None, stride)
    exact = (tensor - base if subtracts else tensor).double()
    assert found.total == pytest.approx(exact.sum().item(), abs=1e-4)
    assert found.squares == pytest.approx(exact.square().sum().item(), rel=1e-6)
    assert (found.peak, found.zeros) == (exact.abs().max().item(), (exact == 0).sum().item())
    sample = exact[::stride][: moments.SAMPLE].tolist()
    assert found.sample(len(sample)).tolist() == sample


@pytest.mark.parametrize("special", [math.nan, -math.nan, -math.inf, -1e-45])
def test_one_entry_is_seen_wherever_it_is(special):
    for place, tensor in enumerate(torch.zeros(1051, 1051)):
        tensor[place] = special
        found = moments.of(tensor)
        assert (repr(found.peak), found.zeros) == (repr(abs(tensor[place].item())), 1050)


def test_rounding_does_not_grow_with_the_length():
    tensor = torch.full((20_000_000,), 0.1)
    assert moments.of(tensor).squares == pytest.approx(len(tensor) * tensor[0].item() ** 2, rel=2e-6)


@pytest.mark.parametrize("numel", [131_072, 131_079, 1_000_003, 8_388_608, 8_388_609])
def test_a_long_tensor_gives_the_same_bits_on_any_number_of_threads(numel):
    tensor, base = torch.randn(2, numel).round(decimals=1)
    tensor[-1] = 100
    exact, before, results = (tensor - base).double(), torch.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found = moments.of(tensor, base)
            results.add((found.total, found.squares, found.peak, found.zeros))
    finally:
        torch.set_num_threads(before)
    [(total, squares, peak, zeros)] = results
    assert total == pytest.approx(exact.sum().item(), abs=1e-2)
    assert squares == pytest.approx(exact.square().sum().item(), rel=1e-6)
    assert (peak, zeros) == (exact.abs().max().item(), (exact == 0).sum().item())


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may come with no such runtime")
def test_the_threads_of_torch_are_found():
    [address] = _torch.openmp_functions("omp_get_max_threads")
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address.value)() == torch.get_num_threads()
    assert _torch.openmp_functions("omp_get_max_threads", "no_such_function") == []


def test_many_norms_at_once():
    tensors = [torch.randn(numel) for numel in (1, 9, 4096)]
    assert moments.norms(tensors) == pytest.approx([tensor.double().norm().item() for tensor in tensors], rel=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        torch.t,
        torch.Tensor.half,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch._neg_view,
        lambda x: x.to("meta"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_memory_that_does_not_read_as_its_entries_is_refused(change):
    plain = torch.randn(4, 4)
    assert moments.of(change(plain)) is None
    assert moments.of(plain, change(plain)) is None
    assert moments.norms([plain, change(plain)]) is None


def test_a_transforms_wrapper_is_refused():
    def measure(row):
        assert moments.of(row) is None
        return row.sum()

    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        transform(measure)(torch.randn(2, 4))
    x = torch.randn(4, requires_grad=True)
    (y := x * 2).register_hook(lambda grad: grad + 0 * measure(grad))
    torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)


def test_a_base_of_another_shape_is_refused():
    assert moments.of(torch.randn(8), torch.randn(4)) is None
