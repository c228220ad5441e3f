"""The flags that name a log and its columns, for `rllib train` and `rllib check`."""

from typing import Annotated, Any

from typer import Option

from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.errors import InputError

Many = list[str] | None
Data = Annotated[Many, Option(help="A log of real steps (initial_data), or its dict as JSON.")]
Obs = Annotated[Many, Option(help="The log's observation columns: repeat it, or use commas.")]
Action = Annotated[Many, Option(help="Its action columns.")]
Time = Annotated[Many, Option(help="Its time column; or its date, and then its time.")]
DayFirst = Annotated[bool | None, Option("--dayfirst/--monthfirst", help="How to read 02/03/2026.")]
RewardFn = Annotated[str | None, Option(help="The reward function, as module.function.")]
Unit = Annotated[str | None, Option(help="One unit of a fleet.")]
DynamicsFn = Annotated[str | None, Option(help="The run's dynamics_fn, as module.function.")]
PolicyModel = Annotated[str | None, Option(help="The policy's custom_model, as module.Class.")]
MemberModel = Annotated[str | None, Option(help="The members' custom_model, as module.Class.")]


def code_of(
    dynamics_fn: str | None, model: str | None, dynamics_model: str | None
) -> dict[str, Any]:
    """Returns the keywords of `load_policy` that the flags describe."""
    return {
        "dynamics_fn": dynamics_fn,
        "model": {"custom_model": model},
        "dynamics_model": {"custom_model": dynamics_model},
    }


def log_of(
    data: Many, obs: Many, action: Many, time: Many, dayfirst: bool | None, unit: str | None = None
) -> Any:
    """Returns the `initial_data` that the flags describe, or None."""
    named = {"obs": obs, "action": action, "time": time, "dayfirst": dayfirst, "unit": unit}
    given = {key: value for key, value in named.items() if value not in (None, [])}
    if given and not data:
        raise InputError(f"--{next(iter(given))} describes a log, so it needs --data.")
    logs = [parse_flag("--data", text) if text.startswith("{") else text for text in data or []]
    paths = logs if len(logs) > 1 else logs[0] if logs else None
    return {"path": paths, **given} if given else paths
