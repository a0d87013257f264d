"""Writes seen through another alias, where the cloned twin is no reference. The values are worked out by hand."""

import pytest
import torch
from helpers import Fn
from torch import nn

import gradtap


def run(model, values):
    x = torch.tensor(values, requires_grad=True)
    with gradtap.trace(model) as t:
        model(x * 1).sum().backward()
    return t, x.grad.tolist()


def test_the_caller_reuses_an_input_that_the_call_wrote():
    # relu_(h) + h is 2 relu(h): both uses are uses of the call's output.
    t, grad = run(Fn(lambda m, h: m.relu(h) + h, relu=nn.ReLU(inplace=True)), [-1.0, 2.0])
    assert t["relu"].grad_output.tolist() == [2, 2]
    assert t["relu"].grad_input.tolist() == grad == [0, 2]


def test_a_returned_slice_is_written_and_the_base_is_used_after():
    def forward(m, h):
        before = (part := m.head(h)).sum() * 100
        part.mul_(3)
        return before + part.sum() * 10 + h.sum()

    # The slice's old value feeds `before` (100) and, tripled, both later uses (3 × 11). h's last entry bypasses it.
    t, grad = run(Fn(forward, head=Fn(lambda m, h: h[:2])), [1.0, 2.0, 3.0])
    assert t["head"].grad_output.tolist() == [133, 133]
    assert t["head"].grad_input.tolist() == [133, 133, 0]
    assert t[""].grad_input.tolist() == grad == [133, 133, 1]


def test_the_base_is_written_and_a_returned_view_is_used_after():
    def forward(m, h):
        part = m.head(h)
        h.mul_(5)
        return part * 2

    t, grad = run(Fn(forward, head=Fn(lambda m, h: h[1:])), [1.0, 2.0, 3.0])
    assert t["head"].grad_output.tolist() == [10, 10]
    assert t["head"].grad_input.tolist() == grad == [0, 10, 10]


def test_a_view_that_is_not_used_after_the_write_gets_none_of_it():
    def forward(m, h):
        before = m.head(h).sum() * 7
        return before + h.mul_(5).sum()

    t, grad = run(Fn(forward, head=Fn(lambda m, h: h[1:])), [1.0, 2.0, 3.0])
    assert t["head"].grad_output.tolist() == [7, 7]
    assert grad == [5, 12, 12]


def test_two_halves_of_one_buffer_are_written_in_turn():
    def forward(m, h):
        left, right = m.left(h), m.right(h)
        return m.twice(left).sum() + m.twice(right).sum() * 10

    parts = {"left": Fn(lambda m, h: h[:1]), "right": Fn(lambda m, h: h[1:]), "twice": Fn(lambda m, h: h.mul_(2))}
    t, grad = run(Fn(forward, **parts), [1.0, 2.0])
    assert t["left"].grad_input.tolist() == [2, 0]
    assert t["right"].grad_input.tolist() == [0, 20]
    assert t["twice#1"].grad_input.tolist() == [20]
    assert grad == [2, 20]


def test_an_expanded_view_used_after_a_write_is_not_guessed():
    def forward(m, h):
        copies = m.copies(h)
        h.mul_(2)
        return copies * torch.tensor([[1.0], [10.0]])

    t, grad = run(Fn(forward, copies=Fn(lambda m, h: h.expand(2, 2))), [1.0, 2.0])
    assert t[""].grad_input.tolist() == grad == [22, 22]
    with pytest.raises(gradtap.GradtapError, match="not known: it is a view"):
        _ = t["copies"].grad_output


@pytest.mark.parametrize("write", [lambda x: x.mul_(3), lambda x: x[:].mul_(3)])
def test_an_older_view_that_is_used_after_a_call_wrote_to_its_base(write):
    writer, h = Fn(lambda m, x: write(x).sum()), torch.ones(3, requires_grad=True) * 1
    with gradtap.trace(writer) as t:
        view = h[:2]
        (writer(h) + 10 * view.sum()).backward()
    assert t[""].grad_input.tolist() == [33, 33, 3]
