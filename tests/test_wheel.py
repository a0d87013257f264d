"""The tag of a wheel with the kernel in it. pip refuses even its own build if the tag is not on its list."""

import platform
import runpy
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT
from packaging import tags


@pytest.fixture
def platform_tag(monkeypatch):
    # Hatchling is only in the environment that builds.
    monkeypatch.setitem(
        sys.modules, "hatchling.builders.hooks.plugin.interface", SimpleNamespace(BuildHookInterface=object)
    )
    return runpy.run_path(str(ROOT / "tools/build_moments.py"))["platform_tag"]


def test_pip_accepts_it_here_and_it_promises_no_other_linux(platform_tag):
    assert tags.Tag("py3", "none", platform_tag()) in tags.sys_tags()
    assert not platform_tag().startswith(("manylinux", "musllinux"))


@pytest.mark.parametrize(
    ("version", "machine", "tag"),
    [("14.4.1", "arm64", "macosx_14_0_arm64"), ("10.15.7", "x86_64", "macosx_10_15_x86_64")],
)
def test_on_macos_it_has_a_minor_version_only_before_11(platform_tag, monkeypatch, version, machine, tag):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), machine))
    assert platform_tag() == tag
