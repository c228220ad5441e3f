"""`rllib evaluate`."""

from __future__ import annotations

import re
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from rllib_mbmpo.cli.files import local_folder
from rllib_mbmpo.cli.flags import DynamicsFn, MemberModel, PolicyModel, Unit, code_of
from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.errors import InputError, suggestion, warn
from rllib_mbmpo.legacy import TUNE_NAMES

if TYPE_CHECKING:
    from rllib_mbmpo.env.simulator import Simulator
    from rllib_mbmpo.storage.checkpoint import Checkpoint

CONFIG_KEYS = ("env", "env_config", "explore", "horizon")
DEFAULT_EPISODES = 10


def evaluate(
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoint or a run's folder, by path or URI.")
    ],
    env: Annotated[str | None, Option("--env", "-e", help="By default, the run's own.")] = None,
    config: Annotated[
        str | None, Option("--config", "-c", help="JSON with env_config, horizon or explore.")
    ] = None,
    episodes: Annotated[int, Option(min=0, help="Stop after this many. [default: 10]")] = 0,
    steps: Annotated[int, Option(min=0, help="Stop after this many real steps.")] = 0,
    seed: Annotated[int, Option(min=0, help="The first reset seed; the others count up.")] = 1000,
    video: Annotated[Path | None, Option(help="Record to this .mp4 or .gif file.")] = None,
    render: Annotated[bool, Option("--render", help="Show the env in a window.")] = False,
    out: Annotated[
        Path | None, Option(help="Save the steps: as a table (.csv, .parquet, .npz) or a pickle.")
    ] = None,
    save_info: Annotated[bool, Option("--save-info", help="Add the infos to the pickle.")] = False,
    use_shelve: Annotated[
        bool, Option("--use-shelve", help="Write a shelf, not a pickle.")
    ] = False,
    unit: Unit = None,
    dynamics_fn: DynamicsFn = None,
    model: PolicyModel = None,
    dynamics_model: MemberModel = None,
    algo: Annotated[str, Option("--algo", "--run", "-a", "-r", hidden=True)] = "MBMPO",
    track_progress: Annotated[bool, Option("--track-progress", hidden=True)] = False,
    local_mode: Annotated[bool, Option("--local-mode", hidden=True)] = False,
) -> None:
    """Run the deterministic policy in the real env, and sum up its returns."""
    if algo not in TUNE_NAMES:
        raise InputError(f"rllib evaluate runs MBMPO checkpoints, not {algo}.")
    if track_progress:
        warn("--track-progress is not needed: each episode is printed as it ends.")
    if local_mode:
        warn("--local-mode is not needed: evaluation starts no Ray.")
    if video and render:
        raise InputError(
            "An env renders either to a window or to frames: give --render or --video."
        )
    options = parse_flag("--config", config) | ({"env": env} if env else {})
    if unknown := [key for key in options if key not in CONFIG_KEYS]:
        hint = suggestion(unknown[0], CONFIG_KEYS)
        raise InputError(f"--config takes {', '.join(CONFIG_KEYS)}, not {unknown[0]!r}.{hint}")

    from rllib_mbmpo.cli.recording import Recorder
    from rllib_mbmpo.env.episodes import run_episode
    from rllib_mbmpo.env.jobs import EpisodeJob
    from rllib_mbmpo.loading import load_controller
    from rllib_mbmpo.storage.run_folders import find_checkpoint

    folder = find_checkpoint(local_folder(checkpoint))
    code = code_of(dynamics_fn, model, dynamics_model)
    controller = load_controller(folder, unit, None, **code)
    episodes = episodes or (0 if steps else DEFAULT_EPISODES)
    returns: list[float] = []
    with ExitStack() as stack:
        simulator = _simulator(
            folder, options, unit, "rgb_array" if video else "human" if render else None
        )
        stack.callback(simulator.close)
        recorder = Recorder(stack, simulator.env, video, out, save_info, use_shelve)
        taken = 0
        while (not episodes or len(returns) < episodes) and (not steps or taken < steps):
            allowance = steps - taken if steps else simulator.horizon
            reset_seed = seed + len(returns)
            if options.get("explore"):
                controller = load_controller(folder, unit, reset_seed, **code)
            job = EpisodeJob(reset_seed, allowance, controller)
            episode = run_episode(simulator, job, observer=recorder.observe)
            episode.check(f"Episode {len(returns) + 1}")
            recorder.tables.append(episode.transitions)
            taken += episode.num_steps
            if not episode.complete:
                print(
                    f"The last episode was cut after {episode.num_steps} steps, and is not counted."
                )
                break
            returns.append(float(episode.transitions.reward.sum()))
            print(f"Episode {len(returns)}: return {returns[-1]:.6g} in {episode.num_steps} steps")
        recorder.save()
    if returns:
        print(
            f"Mean return {fmean(returns):.6g}, standard deviation {pstdev(returns):.4g}, min "
            f"{min(returns):.6g}, max {max(returns):.6g}, over {len(returns)} episode(s)."
        )


def _simulator(
    folder: Path, options: dict[str, Any], unit: str | None, render_mode: str | None
) -> Simulator:
    from rllib_mbmpo.config.options import merged, parse
    from rllib_mbmpo.env.simulator import Simulator
    from rllib_mbmpo.storage.checkpoint import Checkpoint

    checkpoint = Checkpoint.read(folder, prefixes=())
    obs, action = checkpoint.spaces()
    base = _own_env(folder, checkpoint) if options.get("env") is None else {}
    own = (checkpoint.settings.environment.units or {}).get(unit or "", {}) if base else {}
    chosen = merged(merged(merged({"env_config": {}}, base), {"env_config": own}), options)
    if render_mode:
        chosen["env_config"] = chosen["env_config"] | {"render_mode": render_mode}
    simulator = Simulator(parse(chosen).environment)
    try:
        checkpoint.check_spaces(simulator.obs, simulator.action)
    except InputError as error:
        simulator.close()
        raise InputError(
            f"The policy was not trained for the spaces {simulator.obs.space} and "
            f"{simulator.action.space}. {error}"
        ) from None
    simulator.obs.names, simulator.action.names = obs.names, action.names
    return simulator


def _own_env(folder: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the env that the run was evaluated in. Only code and format 1 need the pickle."""
    settings = checkpoint.settings
    code = {k: v for k, v in checkpoint.code.items() if k.startswith(("env", "evaluation"))}
    if code and checkpoint.description["rllib_files"]:
        from rllib_mbmpo.mbmpo.rllib_files import read_algorithm
        from rllib_mbmpo.mbmpo.validation import settings_of

        settings, code = settings_of(read_algorithm(folder, {})[1]), {}
    env = settings.evaluation_env
    if code.keys() - {"env"} or re.search(r"^__main__|<", code.get("env", "")):
        listed = " and ".join(f"{key} ({name})" for key, name in code.items())
        raise InputError(
            f"This run was trained with {listed}, which its checkpoint does not hold. Name the env "
            "with --env, and its arguments with --config."
        )
    if not (env.env or code):
        raise InputError("This policy was trained without an env. Name one with --env.")
    return {"env": env.env or code["env"], "env_config": env.env_config, "horizon": env.horizon}
