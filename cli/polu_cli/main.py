"""The entry point: finds the command, and turns errors into one line and an exit code."""

import os
import signal
import sys
from typing import Any

import click

from polu_cli import bench, check, compare, evaluate, export, inspect, predict, process, train
from polu_cli.output import warn
from polu_export.errors import MismatchError, PoluError, one_line

CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _ExportByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "-h", "--help", "--version"):
            args = ["export", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            code = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # click would exit with 1, which CI reads as a mismatch.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return CLOSED_PIPE
        return code


@click.group(
    "polu-export",
    cls=_ExportByDefault,
    commands=[
        m.command for m in (export, check, predict, inspect, evaluate, bench, train, compare)
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="polu-export")
def cli() -> None:
    """Export PoLU networks as verified, fast ONNX packages.

    \b
    The command `export` may be left out:
      polu-export model.pt --onnx [-o DIR]

    Exit codes: 0 done, 1 mismatch, 2 bad input or could not check.
    """


def main(args: list[str] | None = None) -> None:
    process.take_over()
    sys.exit(run(args))


def run(args: list[str] | None) -> int:
    # A cancelled CI job sends SIGTERM, and should leave as little behind as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with process.quiet():
            return int(cli.main(args, "polu-export", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:
        warn("interrupted")
        return 130
    except PoluError as error:
        warn(f"error: {error}")
        return 1 if isinstance(error, MismatchError) else 2
    except (Exception, SystemExit) as error:  # Either would exit with 1.
        if os.environ.get("POLU_EXPORT_DEBUG"):
            raise
        warn(f"error: {type(error).__name__}: {one_line(error)} (POLU_EXPORT_DEBUG=1 shows where)")
        return 2
    finally:
        signal.signal(signal.SIGTERM, before)
