"""What every page does: it leads from a finding to its evidence, keeps its place in the address, and is safe."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, Fn, mlp
from pages import IS_IN_SIGHT, NARROW, WIDE, as_ranks, call, follow, is_in_sight, residual, resize, table, traced
from torch import nn
from training import Net, train, watched

import gradtap
from gradtap._diagnose.checks import CHECKS

pytestmark = pytest.mark.xdist_group("page")
NASTY = "</script><img src=x onerror=alert(1)>\"'&{{7*7}}<!--"
X = torch.linspace(-1, 1, 64).sin().mul(40).cos().view(16, 4)


def around(function, **children):
    """A model in whose middle, call "12", something goes wrong. It is deep, so that the evidence needs a scroll."""
    pairs = lambda: (layer for _ in range(6) for layer in (nn.Linear(4, 4), nn.LayerNorm(4)))  # noqa: E731
    return nn.Sequential(*pairs(), Fn(function, **children), *pairs())


def steps(model, count=1, loss=lambda model: F.mse_loss(model(X), X.flip(0)), optimizer=None):
    train(model, count, optimizer, lambda model, _: loss(model))


def after_a_step(function):
    """A run whose first step fails has no curve to show."""
    calls = itertools.count()
    return around(lambda m, x: function(x) if next(calls) else x * 1)


def raising(model):
    with pytest.raises(RuntimeError):
        steps(model, 2)


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Failing(WrongSlope):
    @staticmethod
    def backward(ctx, grad):
        raise RuntimeError("no slope")


def carries_its_graph(m, x):
    m.state = x * getattr(m, "state", 1.0)
    return m.state


def skipped(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=2.0**120)
    scaler.scale(model(X).square().sum() * 1e4).backward()
    scaler.step(optimizer)
    scaler.update()


def clipped_while_scaled(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=1024)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(X).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()


def cleared(model, *, when):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        model(X).square().mean().backward()
        if when == "before the step":
            optimizer.zero_grad()
        optimizer.step()


def leaking(model):
    losses = []
    steps(model, 10, lambda model: losses.append(model(X).square().mean()) or losses[-1])


def left_in_eval(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        steps(model, 4, optimizer=optimizer)
        model.eval()


def with_legacy_hook():
    model = around(lambda m, x: m.fc(x) + x, fc=nn.Linear(4, 4))
    model[12].register_backward_hook(lambda module, grad_input, grad_output: print(grad_input[0].norm()))
    return model


def with_dead_units():
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
    nn.init.constant_(model[0].bias, -50)
    return model


def reads_ahead():
    mixer = Fn(lambda m, x: x + m.fc(x.roll(-1, 1)), fc=nn.Linear(6, 6))
    return nn.Sequential(nn.Embedding(9, 6), mixer, nn.Linear(6, 9))


def next_token(model):
    text = torch.randint(9, (4, 8))
    steps(model, 1, lambda model: F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()))


def spiking(model):
    train(model, 24, loss=lambda model, step: F.mse_loss(model(X), X + 3000 * (step == 22)))


def layers(count, gain, activation=nn.Identity):
    model = nn.Sequential(*(layer for _ in range(count) for layer in (nn.Linear(4, 4, bias=False), activation())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, gain)
    return model


def gently(model):
    steps(model, 2, lambda model: model(X * 1e-9).sum(), torch.optim.SGD(model.parameters(), 1e-12))


# By kind: the model, its loop, and words of the evidence in a trace and in a run. None where a watch can't find it.
FAULTS = {
    "nonfinite": (lambda: around(lambda m, x: x + (x * 0).sqrt()), steps, "sqrt in 12", "step 0: NaN"),
    "skipped": (mlp, skipped, "skipped", "step 0:"),
    "overwritten": (lambda: after_a_step(lambda x: x.exp().add_(1)), raising, "wrote in place", "overwritten"),
    "freed": (lambda: around(carries_its_graph), raising, "an earlier backward has freed", "Gradient norm"),
    "raised": (lambda: after_a_step(Failing.apply), raising, "no slope", "raised"),
    "wrong_backward": (lambda: around(lambda m, x: WrongSlope.apply(x)), steps, "WrongSlope in 12", None),
    "cut": (lambda: around(lambda m, x: x + m.fc(x).detach(), fc=nn.Linear(4, 4)), steps, "detach", "12.fc"),
    "unused": (lambda: around(lambda m, x: x * 1, spare=nn.Linear(4, 4)), steps, "no part", "12"),
    "loss": (
        mlp,
        lambda model: steps(model, 2, lambda model: F.cross_entropy(model(X).softmax(1), torch.arange(16) % 4)),
        "cross_entropy",
        "Loss",
    ),
    "mixing": (lambda: around(lambda m, x: x.softmax(0)), steps, "softmax in 12", None),
    "lookahead": (reads_ahead, next_token, "x.roll(-1, 1)", None),
    "leak": (mlp, leaking, "result of mean is kept", "Gradient norm"),
    "hook": (with_legacy_hook, steps, "register_backward_hook", "12"),
    "dead": (with_dead_units, steps, "relu in 1", "100%"),
    "vanishing": (lambda: layers(14, 1, nn.Sigmoid), steps, "vanishing", "smallest: "),
    "exploding": (lambda: layers(14, 4), gently, "exploding", "times that"),
    "spike": (mlp, spiking, "spike", "step 22:"),
    "stale": (mlp, functools.partial(cleared, when="never"), "in .grad", "step 1:"),
    "discarded": (mlp, functools.partial(cleared, when="before the step"), "in .grad", "step 0:"),
    "scaling": (mlp, clipped_while_scaled, "in .grad", "step 0:"),
    "untrained": (
        mlp,
        lambda model: steps(model, 9, optimizer=torch.optim.SGD(model.parameters(), 0)),
        "in .grad",
        "Loss",
    ),
    "diverging": (
        lambda: nn.Linear(4, 4),
        lambda model: steps(model, 14, optimizer=torch.optim.SGD(model.parameters(), 20)),
        "in .grad",
        "Loss",
    ),
    "mode": (lambda: nn.Sequential(nn.Dropout(0.2), mlp()), left_in_eval, "in .grad", "Loss"),
}
NEED_VERIFY = ("wrong_backward", "mixing", "lookahead")


# In one round trip, since it runs some eighty times. Other tests click these buttons with the pointer.
FOLLOW = f"""kind => {{
    document.querySelector("#shown:not([hidden]) button")?.click();  // back to the findings
    const heading = [...document.querySelectorAll("#findings h3")].find((each) => each.textContent.includes(kind));
    heading.querySelector("button").click();
    const evidence = document.querySelector(".evidence");
    return [evidence.textContent, ({IS_IN_SIGHT})(evidence), document.getElementById("shown").innerText];
}}"""


def assert_shows(page, kind, words):
    for size in (WIDE, NARROW):
        if page.viewport_size != size:
            resize(page, size)
        evidence, is_seen, bar = page.evaluate(FOLLOW, f" {kind}")
        assert words in evidence
        assert is_seen, size
        assert kind in bar


def test_every_kind_of_finding_is_followed():
    assert {*FAULTS, "rank"} == {kind for check in CHECKS for kind in check.kinds.split()}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", FAULTS)
def test_show_finds_the_evidence_in_a_trace(show, kind):
    make, loop, words, _ = FAULTS[kind]
    model = make()
    with gradtap.trace(model, verify=kind in NEED_VERIFY) as t:
        loop(model)
    assert_shows(show(t), kind, words)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", [kind for kind, fault in FAULTS.items() if fault[3]])
def test_show_finds_the_evidence_in_a_run(show, tmp_path, kind):
    make, loop, _, words = FAULTS[kind]
    model = make()
    with gradtap.watch(model, tmp_path / "run", every=2):
        loop(model)
    assert_shows(show(gradtap.load(tmp_path / "run")), kind, words)


def test_show_finds_the_rank_and_the_quantity_that_differs(show, tmp_path):
    for name, size in (("a", 1), ("b", 1), ("c", 50)):
        torch.manual_seed(0)
        watched(Net(), tmp_path / name, 4, loss=lambda model, step, size=size: model(X * size).square().mean())
    page = show(as_ranks(tmp_path / "job", *(tmp_path / name for name in "abc")))
    assert_shows(page, "rank in rank 2", "rank 2")
    assert "inputs are 50 times" in page.inner_text("#shown")
    assert page.inner_text(".evidence h3").startswith("Size of the input")
    sizes = [float(row["at step 0"]) for row in table(page, "#rank-table")]
    assert sizes == pytest.approx([X.square().mean().sqrt().item() * size for size in (1, 1, 50)], rel=0.01)
    assert page.inner_text('#rank-table [aria-selected="true"] td') == "rank 2"


def test_the_selection_lives_in_the_address(show):
    page = show(traced(around(lambda m, x: x + (x * 0).sqrt())), NARROW)
    call(page, "3").click()
    call(page, "5").click()
    page.keyboard.press("ArrowDown")  # takes the place of the last, so Back need not undo each key
    follow(page)
    page.reload()
    assert page.inner_text(".evidence .label") == "sqrt in 12"
    assert is_in_sight(page.locator(".evidence"))
    headings = []
    for move in (page.go_back, page.go_back, page.go_forward):
        move()
        headings.append(page.inner_text("#detail h2"))
    assert headings == ["Back through 6 Linear", "Back through 3 LayerNorm", "Back through 6 Linear"]
    assert page.locator("#shown").is_hidden()
    follow(page)
    page.get_by_role("button", name="back to the findings").click()
    assert is_in_sight(page.locator("#findings h3"))
    page.evaluate("location.hash = 'pass=9&call=gone&op=x&side=7&finding=55&view=no&from=5&to=1'")
    assert page.inner_text("#detail h2").startswith("Back through (model)")


def test_a_runs_selection_lives_in_the_address(show, tmp_path):
    page = show(watched(Net(), tmp_path / "run", 10, 3))
    page.select_option("#choose-kind", label="activation")
    page.locator("#layer-table tr", has_text="drop").click()
    for field, step in (("#from", "2"), ("#step", "6")):
        page.fill(field, step)
        page.press(field, "Enter")
    page.reload()
    assert page.inner_text("#layer h2") == "drop: activation"
    assert page.inner_text("#at-step h2") == "All layers, step 6: activation"
    assert page.input_value("#from") == "2"
    page.go_back()
    assert page.inner_text("#at-step h2") == "All layers, step 9: activation"
    page.evaluate("location.hash = 'optimizer=9&call=gone&step=-4&kind=constructor&measure=constructor&rank=3&to=1'")
    assert page.inner_text("#at-step h2") == "All layers, step 0: gradient at the output"


def test_users_text_stays_text(show, tmp_path):
    def forward(m, x):
        return gradtap.tap(m.get_submodule(NASTY)(x), NASTY + "tap") + len("</script><b>secret")

    model = Fn(forward, **{NASTY: nn.Linear(4, 4)})
    page = show(traced(model, lambda out: gradtap.tap(out.sum(), NASTY + "term") + out.mean(), split="terms"))
    assert [row["call"] for row in table(page, "#tree")] == ["(model)", NASTY, NASTY + "tap", NASTY + "term", "(loss)"]
    assert NASTY + "term" in [row["term"] for row in table(page, "#part-table-0")]
    assert NASTY in page.inner_text(".icicle")
    page.locator("#tree tbody tr").nth(2).click()
    page.reload()
    assert "</script><b>secret" in page.inner_text("#detail")
    assert page.locator("img").count() == 0
    with gradtap.watch(model, tmp_path / "run", every=1):
        steps(model, 2)
    page = show(gradtap.load(tmp_path / "run"))
    assert NASTY in [row["layer"] for row in table(page, "#layer-table")]
    assert page.locator("img").count() == 0


def test_a_page_without_source_says_so_and_still_leads_to_the_evidence(show):
    def forward(m, x):
        hidden = gradtap.tap(m.fc(x), "given")
        gradtap.tap(hidden)
        return (hidden * 0).sqrt()

    t = traced(Fn(forward, fc=nn.Linear(4, 4)))
    assert "holds lines of the program" in show(t).inner_text("footer")
    page = show(t, source=False)
    assert "left out" in page.inner_text("footer")
    assert {"tap1", "given"} <= {row["call"] for row in table(page, "#tree")}
    assert follow(page).locator(".label").inner_text() == "sqrt in (model)"
    assert not any(page.locator("main code").all_inner_texts())


def test_a_notebook_gets_the_page_in_a_frame(show, tmp_path):
    (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{traced(residual())._repr_html_()}', "utf-8")
    frame = show(tmp_path / "cell.html").frame_locator("iframe")
    call(frame, "2.act").click()
    assert frame.locator("#detail h2").inner_text() == "Back through 2.act ReLU"


def test_files_of_the_last_release_open(show):
    t, run = (gradtap.load(ROOT / "tests/samples" / name) for name in ("trace-v1.json", "run-v1"))
    page = show(t)
    assert len(table(page, "#tree")) > len(t.calls)
    assert page.locator("#detail .node").count() > 2
    paper = lambda: page.evaluate("getComputedStyle(document.body).backgroundColor")  # noqa: E731
    light = paper()
    page.click("#theme")
    assert (light, paper()) == ("rgb(255, 255, 255)", "rgb(20, 23, 28)")
    page = show(run)
    names = {row["name"] or "(model)" for row in run.rows() if row["kind"] == "grad_output"}
    assert {row["layer"] for row in table(page, "#layer-table")} >= names
