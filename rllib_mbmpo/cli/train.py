"""`rllib train`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from rllib_mbmpo.cli import flags
from rllib_mbmpo.cli.experiments import Experiment, read_experiments
from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.errors import InputError, suggestion, warn

# Flags of the last `rllib` command that are gone. After the first group, training goes on.
NEEDLESS = {
    "--queue-trials": "set shrink_to_cluster: false to wait for an autoscaler",
    "--torch": "torch is the only framework",
    "--trace": "it was for TensorFlow, and torch is the only framework",
}
_LOGGER = "pass Tune's WandbLoggerCallback to tune.Tuner in Python"
_SCHEDULER = "pass a scheduler to tune.Tuner in Python, as in examples/tune_search.py"
REFUSED = {
    "--local-mode": "to debug, call config.build_algo().train() in Python with 0 runners",
    "--ray-num-nodes": "start a cluster with `ray start`, and give --ray-address",
    "--resources-per-trial": "set num_env_runners, num_cpus_for_main_process or num_gpus in --config",
    "--scheduler": _SCHEDULER,
    "--scheduler-config": _SCHEDULER,
    "--upload-dir": "give the URI to --local-dir",
    "--wandb-key": _LOGGER,
    "--wandb-project": _LOGGER,
    "--wandb-run-name": _LOGGER,
}
Text = str | None
Number = int | None


def train(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="[file PATH]")] = None,
    file: Annotated[
        Path | None, Option("--config-file", "--file", "-f", help="YAML, JSON or Python.")
    ] = None,
    run: Annotated[
        Text, Option("--run", "--algo", "-r", "-a", help="MBMPO (default), PPO, ...")
    ] = None,
    env: Annotated[Text, Option("--env", "-e", help="A Gymnasium id, or module.Class.")] = None,
    config: Annotated[Text, Option("--config", "-c", help="JSON, merged into the file's.")] = None,
    stop: Annotated[
        Text, Option("--stop", "-s", help="JSON, replacing the file's criteria.")
    ] = None,
    data: flags.Data = None,
    obs: flags.Obs = None,
    action: flags.Action = None,
    time: flags.Time = None,
    dayfirst: flags.DayFirst = None,
    unit: flags.Unit = None,
    reward_fn: flags.RewardFn = None,
    name: Annotated[Text, Option("--experiment-name", "-n", help="The run's folder name.")] = None,
    num_samples: Annotated[Number, Option(help="How often to repeat each trial.")] = None,
    local_dir: Annotated[Text, Option(help="Where runs go. [default: ~/ray_results]")] = None,
    checkpoint_freq: Annotated[
        Number, Option(help="Iterations per checkpoint. [default: 1]")
    ] = None,
    checkpoint_at_end: Annotated[bool | None, Option(help="[default: yes]")] = None,
    keep_checkpoints_num: Annotated[Number, Option(help="[default: 3]")] = None,
    checkpoint_score_attr: Annotated[
        Text, Option(help="Keep the best by this key (or min-KEY).")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue this experiment's last run.")
    ] = False,
    restore: Annotated[Text, Option(help="Start a new run from this checkpoint.")] = None,
    framework: Annotated[Text, Option(help="Only torch.")] = None,
    verbose: Annotated[int, Option("-v", count=True, help="Show Ray's log; -vv in full.")] = 0,
    ray_address: Annotated[Text, Option(help="Join this cluster.")] = None,
    ray_ui: Annotated[bool, Option(help="Start Ray's dashboard.")] = False,
    ray_num_cpus: Annotated[Number, Option(min=1, help="For a new local cluster.")] = None,
    ray_num_gpus: Annotated[Number, Option(min=0, help="For a new local cluster.")] = None,
    ray_object_store_memory: Annotated[
        Number, Option(help="Bytes, for a new local cluster.")
    ] = None,
) -> None:
    """Train through Ray Tune, from an experiment file, from flags, or from both."""
    file = _file_argument(
        words or [], file, [flag for p in context.command.params for flag in p.opts]
    )
    if resume and restore:
        warn("--resume continues the last run, so --restore only applies if it has no checkpoint.")
    settings = parse_flag("--config", config)
    log = flags.log_of(data, obs, action, time, dayfirst, unit)
    named = {"initial_data": log, "reward_fn": reward_fn, "framework": framework}
    settings |= {key: value for key, value in named.items() if value}
    given: dict[str, Any] = {
        "run": run,
        "config": settings,
        "env": env,
        "stop": stop and parse_flag("--stop", stop),
        "name": name,
        "num_samples": num_samples,
        "local_dir": local_dir,
        "checkpoint_freq": checkpoint_freq,
        "checkpoint_at_end": checkpoint_at_end,
        "keep_checkpoints_num": keep_checkpoints_num,
        "checkpoint_score_attr": checkpoint_score_attr,
        "restore": restore,
    }
    experiments = read_experiments(file) if file else [Experiment(name="default")]
    if len(experiments) > 1 and (name or restore):
        raise InputError(
            f"{file} has several experiments, so they cannot share one name or --restore."
        )
    for experiment in experiments:
        experiment.update({key: value for key, value in given.items() if value is not None})
    cluster = {
        "num_cpus": ray_num_cpus,
        "num_gpus": ray_num_gpus,
        "object_store_memory": ray_object_store_memory,
    }
    is_new_cluster = ray_ui or any(value is not None for value in cluster.values())
    if ray_address and is_new_cluster:
        raise InputError(
            "--ray-address joins a running cluster, which the other --ray flags cannot change."
        )
    start = {"address": "local" if is_new_cluster else ray_address, "include_dashboard": ray_ui}

    from rllib_mbmpo.cli.session import run_all

    run_all(experiments, resume, verbose, cluster | start)


def _file_argument(words: list[str], file: Path | None, known: list[str]) -> Path | None:
    """Answers flags that we do not have, and reads the form `train file PATH`."""
    rest = []
    for word in words:
        flag = word.partition("=")[0]
        if flag in NEEDLESS:
            warn(f"{flag} has no effect: {NEEDLESS[flag]}.")
        elif flag in REFUSED:
            raise InputError(f"{flag} is gone: {REFUSED[flag]}.")
        elif flag.startswith("-"):
            raise InputError(f"There is no flag {flag}.{suggestion(flag, known)}")
        else:
            rest.append(word)
    if not rest:
        return file
    if file or len(rest) != 2 or rest[0] != "file":
        raise InputError(
            f"Unexpected {' '.join(rest)!r}. Give one file, as `-f PATH` or `file PATH`."
        )
    return Path(rest[1])
