"""The command line."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import gradtap
from gradtap._cli.check import CheckJob
from gradtap._cli.report import report as report_on_trace
from gradtap._cli.run import TraceJob, say, watched
from gradtap._cli.script import Script
from gradtap._errors import GradtapError
from gradtap._output.terminal import Lines
from gradtap._split.splitter import SplitOptions
from gradtap._store.files import jsonable
from gradtap._watch.steps import WatchOptions

_PATH = click.Path(path_type=Path)
_FULL = click.option("--full", is_flag=True, help="Print every row and pass of a trace, and an explanation.")
_NO_SOURCE = click.option("--no-source", is_flag=True, help="Leave your source's lines and names out of the file.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gradtap.__version__)
def command() -> None:
    """Say why a PyTorch script doesn't train, and explain its backward pass. Start with: gradtap check train.py"""


@command.command()
def demo() -> None:
    """Check a broken script, then trace a small residual network and explain one block."""
    from gradtap import _demo

    _demo.main()


@command.command(context_settings={"allow_interspersed_args": False})
@click.option("--steps", type=click.IntRange(min=1), default=100, metavar="N", help="Stop after N steps (100).")
@click.option("--json", "json_path", type=_PATH, metavar="FILE", help="Write the findings as JSON too.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def check(steps: int, json_path: Path | None, is_module: bool, script: str, args: tuple[str, ...]) -> None:
    """Say why SCRIPT's model doesn't train: run its first steps with every check on.

    The findings go to standard error. The status is 1 if one is an error, or if the script fails.
    """
    sys.exit(CheckJob(steps, json_path).run(Script(script, args, is_module=is_module)))


@command.command(context_settings={"allow_interspersed_args": False})
@click.option("--step", type=click.IntRange(min=0), metavar="N", help="The step to trace. The first is 0, the default.")
@click.option("--stop", is_flag=True, help="End the script after that step.")
@click.option("--strict", is_flag=True, help="Fail if there is an error finding.")
@click.option("--save", type=_PATH, metavar="FILE", help="Save the trace; as a page if FILE ends in .html.")
@click.option("--watch", type=_PATH, metavar="DIR", help="Record the whole run in DIR.")
@click.option("--every", type=click.IntRange(min=1), metavar="N", help="With --watch, sample every Nth step (50).")
@click.option("--split", type=click.Choice(["samples", "terms"]), help="Divide the gradient by sample or by loss term.")
@click.option("--batch-dim", type=int, default=0, metavar="N", help="The input's axis that numbers the samples (0).")
@_FULL
@_NO_SOURCE
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    step: int | None,
    stop: bool,
    strict: bool,
    save: Path | None,
    watch: Path | None,
    every: int | None,
    split: str | None,
    batch_dim: int,
    full: bool,
    no_source: bool,
    is_module: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT as python would, trace one step or watch them all, and report on standard error."""
    if every is not None and watch is None:
        raise click.UsageError("--every needs --watch DIR.")
    if no_source and save is None:
        raise click.UsageError("--no-source needs --save FILE. For a run's page, use gradtap report --html.")
    splitting = SplitOptions.of(split, batch_dim)
    job: Callable[[], object] = (program := Script(script, args, is_module=is_module)).run
    if watch is None or step is not None or stop or save is not None:
        job = functools.partial(TraceJob(step or 0, stop, strict, save, full, splitting, not no_source).run, program)
    options = WatchOptions(every or 50, split=splitting, batch_dim=batch_dim, from_start=True)
    sys.exit(job() if watch is None else watched(job, program, watch, options, strict=strict))  # type: ignore[arg-type]


@command.command()
@click.argument("path", type=_PATH)
@click.option("--explain", metavar="NAME", help="Explain a call or tap of a trace. The end of its name will do.")
@click.option("--memory", is_flag=True, help="Show what a trace's graph held for the backward, by line and module.")
@_FULL
@click.option("--html", type=_PATH, metavar="FILE", help="Write the page.")
@_NO_SOURCE
@click.option("--json", "as_json", is_flag=True, help="Print the rows and findings as JSON.")
def report(
    path: Path, explain: str | None, memory: bool, full: bool, html: Path | None, no_source: bool, as_json: bool
) -> None:
    """Show a saved trace, or a watched run, also one that is still running."""
    result = gradtap.load(path)
    if explain is not None and isinstance(result, gradtap.Run):
        raise GradtapError(f"A run has no ops to explain. Its replayed steps have, in {path / 'incidents'}.")
    if memory and isinstance(result, gradtap.Run):
        raise GradtapError("A run has no record of memory. Save a trace with `gradtap run --save FILE`, and show that.")
    if html is not None:
        _write_page(html, result._page(), no_source)
    if no_source and isinstance(result, gradtap.Trace):
        result = result._without_source()
    if as_json:
        if no_source and isinstance(result, gradtap.Run):
            rows, findings = result._without_source()
        else:
            rows, findings = result.rows(), result.findings
        content: dict[str, object] = {"rows": rows, "findings": [finding._columns() for finding in findings]}
        if explain is not None and isinstance(result, gradtap.Trace):
            content["explanation"] = result.explain(explain)
        if memory and isinstance(result, gradtap.Trace):
            content["memory"] = list(result.memory())
        click.echo(json.dumps(jsonable(content), allow_nan=False))
    elif (explain is not None or memory) and isinstance(result, gradtap.Trace):
        lines = Lines()
        if explain is not None:
            result._write_explanation(lines, explain)
            lines.blank()
        if memory:
            lines.extend(result.memory()._lines(full=full))
        lines.write(sys.stdout)
    elif html is None and isinstance(result, gradtap.Trace):
        footer = "To explain a call: add --explain NAME" if result.calls else ""
        report_on_trace(result, "", footer, full=full).write(sys.stdout)
    elif html is None:
        result._lines().write(sys.stdout)


@command.command()
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH)
@click.option("--html", type=_PATH, metavar="FILE", help="Write the page.")
@_NO_SOURCE
def diff(a: Path, b: Path, html: Path | None, no_source: bool) -> None:
    """Show where the gradients of two saved traces, or two runs, first part."""
    comparison = gradtap.compare(gradtap.load(a), gradtap.load(b))
    comparison._lines().write(sys.stdout)
    if html is not None:
        _write_page(html, comparison._page([a, b]), no_source)


def _write_page(path: Path, content: dict[str, Any], no_source: bool) -> None:
    from gradtap._output.page import document

    document.save(path, content, source=not no_source)
    say(f"wrote {path}." + ("" if no_source else " It holds lines of your source; --no-source leaves them out."))


def main() -> None:
    try:
        command(prog_name="gradtap")
    except GradtapError as error:
        say(str(error))
        sys.exit(2)
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
