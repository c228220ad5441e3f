"""`rllib check`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rllib_mbmpo.cli import flags
from rllib_mbmpo.cli.files import replacing
from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.errors import InputError


def check(
    env: Annotated[
        str | None, typer.Option("--env", "-e", help="A Gymnasium id, or module.Class.")
    ] = None,
    env_config: Annotated[str | None, typer.Option(help="The env's arguments, as JSON.")] = None,
    horizon: Annotated[
        int | None, typer.Option(min=1, help="The most steps of an episode.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=0, help="Random real steps. [default: 200; 0 with --data]")
    ] = None,
    data: flags.Data = None,
    obs: flags.Obs = None,
    action: flags.Action = None,
    time: flags.Time = None,
    dayfirst: flags.DayFirst = None,
    reward_fn: flags.RewardFn = None,
    valid: Annotated[
        str | None, typer.Option(help="Each entry's range of live readings, as JSON.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Plot the log to this .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Say what training would use, what it would learn, and what is wrong with an env or a log."""
    arguments = parse_flag("--env-config", env_config)
    log = flags.log_of(data, obs, action, time, dayfirst)
    if env is None and log is None:
        raise InputError("There is nothing to check. Give --env, --data or both.")
    if output and (log is None or output.suffix.lower() not in (".png", ".svg", ".pdf")):
        raise InputError(
            f"-o plots a log, so it needs --data and a .png, .svg or .pdf file, not {output}."
        )
    from rllib_mbmpo.diagnostics.check import check_env

    options: dict[str, Any] = {"horizon": horizon, "reward_fn": reward_fn, "data": log}
    options["valid"] = parse_flag("--valid", valid) or None
    report = check_env(
        env, arguments, steps=200 * (log is None) if steps is None else steps, **options
    )
    if output and report.ok:
        from rllib_mbmpo.diagnostics.plant_figures import plot_logs

        with replacing(output) as file:
            plot_logs(report, file)
        print(f"Wrote {output}.")
    if not report.ok:
        raise typer.Exit(1)
