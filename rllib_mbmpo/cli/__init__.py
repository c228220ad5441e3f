"""The `rllib` command. Commands import Ray and torch late, so that help and errors come at once."""

import os
import sys
import warnings
from typing import Any

import typer

from rllib_mbmpo.cli.check import check
from rllib_mbmpo.cli.evaluate import evaluate
from rllib_mbmpo.cli.export import export, report
from rllib_mbmpo.cli.train import train
from rllib_mbmpo.errors import InputError, MBMPOWarning, TrainingError, printable

app = typer.Typer(
    help="Train, check, evaluate and export MB-MPO.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"ignore_unknown_options": True})(train)
for command in (check, evaluate, export, report):
    app.command()(command)


def main() -> None:
    """Runs a command. An error that the user can mend gets its message and no traceback."""
    sys.path.append(os.getcwd())  # So that `--env my_module.MyEnv` finds the user's file.
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    usual = warnings.formatwarning

    def plain(message: Any, category: type[Warning], *where: Any) -> str:
        return (
            f"Warning: {message}\n"
            if category is MBMPOWarning
            else usual(message, category, *where)
        )

    warnings.formatwarning = plain  # type: ignore[assignment]
    try:
        app(prog_name="rllib")
    except (InputError, TrainingError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
