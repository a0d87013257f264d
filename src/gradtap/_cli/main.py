"""The command line."""

import json
import os
import sys
from pathlib import Path

import click

import gradtap
from gradtap._cli.run import TraceJob, say
from gradtap._cli.script import Script
from gradtap._errors import GradtapError
from gradtap._output.files import jsonable
from gradtap._output.terminal import Lines

_PATH = click.Path(path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gradtap.__version__)
def command() -> None:
    """See and explain the backward pass of a PyTorch script that you have not changed."""


@command.command()
def demo() -> None:
    """Trace a small residual network with in-place ops, and explain one block."""
    from gradtap import _demo

    _demo.main()


@command.command(context_settings={"allow_interspersed_args": False})
@click.option("--step", type=click.IntRange(min=0), default=0, metavar="N", help="The step to trace. The first is 0.")
@click.option("--stop", is_flag=True, help="End the script after that step.")
@click.option("--strict", is_flag=True, help="Fail if there is an error finding.")
@click.option("--save", type=_PATH, metavar="FILE", help="Save the trace.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    step: int, stop: bool, strict: bool, save: Path | None, is_module: bool, script: str, args: tuple[str, ...]
) -> None:
    """Run SCRIPT as python would, trace one step, and report on standard error."""
    status = TraceJob(step, stop, strict, save).run(Script(script, args, is_module=is_module))
    sys.exit(status)  # type: ignore[arg-type]


@command.command()
@click.argument("path", type=_PATH)
@click.option("--explain", metavar="NAME", help="Explain this call or tap, op by op.")
@click.option("--json", "as_json", is_flag=True, help="Print the rows and findings as JSON.")
def report(path: Path, explain: str | None, as_json: bool) -> None:
    """Show a saved trace."""
    result = gradtap.load(path)
    if as_json:
        document = {"rows": result.rows(), "findings": [finding._columns() for finding in result.findings]}
        if explain is not None:
            document["explanation"] = result.explain(explain)  # type: ignore[assignment]
        click.echo(json.dumps(jsonable(document), allow_nan=False))
    elif explain is not None:
        lines = Lines()
        result._write_explanation(lines, explain)
        lines.write(sys.stdout)
    else:
        result._lines().write(sys.stdout)


@command.command()
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH)
def diff(a: Path, b: Path) -> None:
    """Show where the gradients of two saved traces, or two runs, first part."""
    gradtap.compare(gradtap.load(a), gradtap.load(b))._lines().write(sys.stdout)


def main() -> None:
    try:
        command(prog_name="gradtap")
    except GradtapError as error:
        say(str(error))
        sys.exit(2)
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
