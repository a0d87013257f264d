"""What is released must keep working. These lists may grow, and nothing in them may change."""

import functools
import inspect
import re

import pytest
from forks import forked
from helpers import python

import gradtap
from gradtap._cli.main import command

SIGNATURES = {
    "trace": "(model=None, where='**', *, keep='grads', verify=False, split=None, batch_dim=0"
    ", inside=False, force_grad=False)",
    "tap": "(x, name=None, *, grad=None)",
    "hook": "(model, where, *, grad_output=None, grad_input=None, grad_params=None, save=True)",
    "custom_backward": "(forward, backward)",
    "close_all": "()",
    "compare": "(a, b)",
    "attribute": "(model, inputs, target, *, method, baseline=None, layer=None, rules=None, eps=None, gamma=None, "
    "steps=None, samples=None, noise=None)",
    "watch": "(model, path, where='**', *, every=50, on_nonfinite='continue', log=None"
    ", step=None, spike=10, replay='safe', split=None, batch_dim=0)",
    "load": "(path)",
    "rules.scale": "(k)",
    "rules.reverse": "(k=1)",
    "rules.stop": "()",
    "rules.clip": "(value=None, norm=None)",
    "rules.noise": "(std)",
    "rules.straight_through": "()",
    "rules.guided": "()",
    "rules.ratio": "(eps=1e-09)",
    "extras.tensorboard": "(writer)",
    "extras.TrainerCallback": "(path, where='**', *, every=50, on_nonfinite='continue', log=None"
    ", step=None, spike=10, replay='safe', split=None, batch_dim=0)",
    "Attribution.save": "(self, path, *, tokens=None)",
    "Call.vjp": "(self, grad=None)",
    "Trace.explain": "(self, what=None)",
    "Trace.save": "(self, path, *, source=True)",
    "Run.rows": "(self, rank=None)",
    "Run.save": "(self, path, *, source=True)",
}
NAMES = {
    gradtap: "Attribution Call Comparison Finding GradtapError GradtapWarning Hook Run Split Tap Trace Watch attribute "
    "close_all compare custom_backward extras hook load rules tap trace watch",
    gradtap.Attribution: "save",
    gradtap.Hook: "close count",
    gradtap.rules: "clip guided noise ratio reverse scale stop straight_through",
    gradtap.extras: "LightningCallback TrainerCallback tensorboard",
    gradtap.Trace: "assert_healthy calls close explain findings memory passes rows save split taps",
    gradtap.Split: "cosines noise_scale norms parts rows shares",
    gradtap.Run: "findings rows save",
    gradtap.Call: "arguments grad_input grad_inputs grad_output grad_outputs grad_params input inputs loss_scale "
    "output outputs replaced vjp",
}
FLAGS = {
    "demo": "",
    "check": "--json --steps -m",
    "run": "--batch-dim --every --full --no-source --save --split --step --stop --strict --watch -m",
    "report": "--explain --full --html --json --memory --no-source",
    "diff": "--html --no-source",
}


PUBLIC = [
    *(name for name in gradtap.__all__ if name not in ("extras", "rules")),
    *(f"rules.{name}" for name in gradtap.rules.__all__),
    *(f"extras.{name}" for name in gradtap.extras.__all__),
]
# Users are handed these and never construct them, so their constructors' arguments are private.
HANDED = {"Attribution", "Call", "Comparison", "Finding", "Hook", "Run", "Split", "Tap", "Trace", "Watch"}


def public(path):
    return functools.reduce(getattr, path.split("."), gradtap)


def unexplained(function):
    """The arguments that the docstring doesn't name."""
    words = re.findall(r"\w+", inspect.getdoc(function))
    return [name for name in inspect.signature(function).parameters if name != "self" and name not in words]


@pytest.mark.parametrize("path", PUBLIC)
def test_help_names_every_argument(path):
    if path == "extras.LightningCallback":
        pytest.importorskip("lightning")
    found = public(path)
    assert found.__doc__
    if path not in HANDED and path not in ("GradtapError", "GradtapWarning"):
        assert unexplained(found) == []


@pytest.mark.parametrize("path", sorted(HANDED))
def test_help_covers_every_member(path):
    owner = public(path)
    members = {name: member for name, member in inspect.getmembers(owner) if not name.startswith("_")}
    methods = {name: member for name, member in members.items() if inspect.isfunction(member)}
    properties = [name for name, member in members.items() if isinstance(member, property | functools.cached_property)]
    assert [name for name in (*methods, *properties) if not inspect.getdoc(members[name])] == []
    assert {name: unexplained(method) for name, method in methods.items() if unexplained(method)} == {}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(public(path)).parameters.values()]
    assert str(inspect.Signature(parameters)) == SIGNATURES[path]


@pytest.mark.parametrize("owner", NAMES, ids=lambda owner: owner.__name__)
def test_names(owner):
    names = getattr(owner, "__all__", None) or [name for name in dir(owner) if not name.startswith("_")]
    assert sorted(names) == NAMES[owner].split()


def test_flags():
    found = {name: [o for p in sub.params for o in p.opts if o[0] == "-"] for name, sub in command.commands.items()}
    assert {name: " ".join(sorted(flags)) for name, flags in found.items()} == FLAGS


def test_importing_loads_nothing_heavy():
    code = "import torch, sys; before = set(sys.modules); from gradtap import trace, hook, watch, load"
    loaded = python("-c", f"{code}; print(set(sys.modules) - before)").stdout
    assert "gradtap._trace" in loaded
    assert not re.findall(r"'(rich|click|jinja2|safetensors|torch\._dynamo|gradtap\._attribution)'", loaded)


def test_a_name_can_first_be_used_in_compiled_code():
    code = "import torch, gradtap; f = torch.compile(lambda x: gradtap.tap(x * 2), fullgraph=True, backend='eager')"
    assert forked("-c", f"{code}; print(f(torch.ones(())))").stdout == "tensor(2.)\n"
