"""`rllib check`."""

from typing import Annotated, Any

import typer

from rllib_mbmpo.cli import log_flags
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
    data: log_flags.Data = None,
    obs: log_flags.Obs = None,
    action: log_flags.Action = None,
    time: log_flags.Time = None,
    dayfirst: log_flags.DayFirst = None,
    reward_fn: log_flags.RewardFn = None,
) -> None:
    """Say what training would use, what it would learn, and what is wrong with an env or a log."""
    arguments = parse_flag("--env-config", env_config)
    log = log_flags.log_of(data, obs, action, time, dayfirst)
    if env is None and log is None:
        raise InputError("There is nothing to check. Give --env, --data or both.")
    from rllib_mbmpo.env.check import check_env

    options: dict[str, Any] = {"horizon": horizon, "reward_fn": reward_fn, "data": log}
    if not check_env(
        env, arguments, steps=200 * (log is None) if steps is None else steps, **options
    ).ok:
        raise typer.Exit(1)
