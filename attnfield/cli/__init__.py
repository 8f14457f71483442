"""The command line. It parses, calls the Python API and prints."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from attnfield import __version__
from attnfield.cli import deviations, fields, geometry, interventions, jobs, reading, synthetic
from attnfield.cli.failures import one_line

app = typer.Typer(
    help="Mean-field analysis of attention.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    jobs.analyze,
    synthetic.validate,
    synthetic.simulate,
    fields.fit,
    fields.info,
    fields.compact,
    fields.calibrate,
    reading.heads,
    reading.spectrum,
    reading.compare,
    geometry.rollout,
    geometry.error_budget,
    deviations.deviation,
    deviations.reliance,
    interventions.attribute,
    interventions.substitute,
    interventions.function_vector,
    jobs.training,
    jobs.figures,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"attnfield {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _leave_uncollected() -> None:
    gc.freeze()
    # Triton's bindings, which torch loads, would then list their objects as leaks on stderr.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Full collections would spend a second walking torch's modules, on import and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_leave_uncollected)
    # A token may hold a character that the terminal or the pipe cannot encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="attnfield")
    except Exception as error:
        if (message := one_line(error, app, sys.argv[1:])) is None:
            raise
        sys.exit(message)
