"""`rllib check`."""

from typing import Annotated

import typer

from rllib_mbmpo.cli.yaml_files import parse_flag


def check(
    env: Annotated[str, typer.Option("--env", "-e", help="A Gymnasium id, or module.Class.")],
    env_config: Annotated[str | None, typer.Option(help="The env's arguments, as JSON.")] = None,
    horizon: Annotated[
        int | None, typer.Option(min=1, help="The most steps of an episode.")
    ] = None,
    steps: Annotated[int, typer.Option(min=0, help="Random real steps to take.")] = 200,
) -> None:
    """Say what training would use, what it would learn, and what is wrong with an env."""
    arguments = parse_flag("--env-config", env_config)
    from rllib_mbmpo.env.check import check_env

    if not check_env(env, arguments, horizon=horizon, steps=steps).ok:
        raise typer.Exit(1)
