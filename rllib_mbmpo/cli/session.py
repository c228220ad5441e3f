"""Runs planned trials through Ray Tune, and says how each ended."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import typer

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.cli.bar import Bar
from rllib_mbmpo.cli.experiments import Experiment
from rllib_mbmpo.cli.stopping import Stopping
from rllib_mbmpo.config.locations import location_of
from rllib_mbmpo.errors import InputError, TrainingError, warn
from rllib_mbmpo.legacy import TUNE_NAMES

if TYPE_CHECKING:
    from rllib_mbmpo.cli.trials import TrialPlan


def run_all(
    experiments: list[Experiment], resume: bool, verbose: int, cluster: dict[str, Any]
) -> None:
    """Checks all experiments, then runs them in turn. Exits non-zero if any trial did not finish."""
    with Bar("Starting Ray") as bar:
        _run_all(experiments, resume, verbose, cluster, bar)


def _run_all(
    experiments: list[Experiment], resume: bool, verbose: int, cluster: dict[str, Any], bar: Bar
) -> None:
    level = ("CRITICAL", "INFO", "DEBUG")[min(verbose, 2)]
    if not verbose:
        _silence_ray()
    import ray

    from rllib_mbmpo.cli.cluster import send_local_code
    from rllib_mbmpo.cli.planning import claim, folder_of, plan

    for name in ("ray", "ray.rllib", "ray.tune"):
        logging.getLogger(name).setLevel(level)
    plans, resumes = [], []
    any_started = resume and any(folder_of(e).exists() for e in experiments)
    for experiment in experiments:
        # An interrupted file may have experiments that were never reached.
        resumes.append(resume and (folder_of(experiment).exists() or not any_started))
        with experiment.naming_the_line():
            plans.append(plan(experiment, resumes[-1]))
    failed, stopping = False, Stopping()
    try:
        stopping.listen()
        for index, experiment in enumerate(experiments):
            while not claim(experiment, plans[index]):
                plans[index] = plan(experiment, resumes[index])
        _start_ray(level, cluster)
        stopping.listen()
        if address := ray_hooks.joined_cluster():
            print(f"Using the Ray cluster at {address}; --ray-address local starts a new one.")
            for trial in (trial for trials in plans for trial in trials):
                send_local_code(trial.config)
        for experiment, trials in zip(experiments, plans, strict=True):
            failed |= not _run(experiment, trials, verbose, bar)
    except KeyboardInterrupt:
        stopping.say_how_to_resume()
        raise typer.Exit(stopping.status) from None
    except ConnectionError as error:
        raise InputError(f"Cannot reach the Ray cluster: {error}") from None
    finally:
        ray.shutdown()
    if failed:
        raise typer.Exit(1)


def _start_ray(level: str, cluster: dict[str, Any]) -> None:
    import ray

    is_new = not ray_hooks.would_join(cluster["address"])
    daemons = nullcontext() if cluster["include_dashboard"] else ray_hooks.without_idle_daemons()
    network = ray_hooks.on_this_machine() if is_new else nullcontext()
    with ray_hooks.daemons_in_their_own_groups(), daemons, network:
        ray.init(logging_level=level, **cluster)


def _silence_ray() -> None:
    """Keeps Ray's own notices out, here and in the workers. Ours and the user's still show."""
    os.environ.setdefault("RAY_LOGGER_LEVEL", "error")
    os.environ.setdefault(
        "RAY_DEDUP_LOGS_SKIP_REGEX", "has constructor arguments in the object store"
    )
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning,ignore::FutureWarning")
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category)


def _run(experiment: Experiment, plans: list[TrialPlan], verbose: int, bar: Bar) -> bool:
    from ray import tune

    from rllib_mbmpo.cli.cluster import RemoteRestores
    from rllib_mbmpo.cli.planning import watched_keys
    from rllib_mbmpo.cli.progress import ProgressTable

    until = " or ".join(f"{key} >= {value:g}" for key, value in experiment.stop.items())
    if any(trial.config.get("max_real_steps") for trial in plans):
        until = " or ".join(filter(None, [until, "max_real_steps"]))
    print(f"{experiment.name}: {experiment.run}, {len(plans)} trial(s), until {until or 'Ctrl-C'}")
    for trial in plans:
        if trial.is_finished:
            print(f"Already finished; give another --stop to go on. Checkpoint: {trial.restore}")
        elif trial.resumed_steps is not None:
            source = trial.restore_uri or trial.restore or trial.journal
            print(f"Continuing from {source}, after {trial.resumed_steps:,} real steps")
        elif trial.restore:
            print(f"Continuing from {trial.restore_uri or trial.restore}")
    labels = {p.folder: f"#{n} {p.label}" if len(plans) > 1 else "" for n, p in enumerate(plans)}
    pending = [_for_tune(experiment, trial, verbose) for trial in plans if not trial.is_finished]
    if not pending:
        return True
    sys.stdout.flush()
    bar.begin(experiment.name)
    try:
        callbacks = [
            ProgressTable(labels, watched_keys(experiment), experiment.stop, bar),
            RemoteRestores(plans),
        ]
        trials = tune.run(
            pending, callbacks=callbacks, verbose=0, raise_on_failed_trial=False
        ).trials
    except tune.TuneError as error:
        if isinstance(cause := error.__cause__ or error.__context__, InputError):
            raise cause from None
        raise
    for trial in trials:
        label = labels[trial.storage.trial_dir_name]
        if trial.status == "ERROR":
            print(f"Error: {f'trial {label}: ' if label else ''}{_cause(trial)}", file=sys.stderr)
        if trial.checkpoint:
            print(f"Checkpoint{f' of {label}' if label else ''}: {trial.checkpoint.path}")
    # Tune catches Ctrl-C itself, and marks the trials that it then stops as terminated too.
    if sum(t.status == "ERROR" or t.last_result.get("done", False) for t in trials) < len(pending):
        raise KeyboardInterrupt
    return all(trial.status == "TERMINATED" for trial in trials)


def _for_tune(experiment: Experiment, trial: TrialPlan, verbose: int) -> Any:
    from ray import tune
    from ray.rllib.algorithms.registry import ALGORITHMS

    from rllib_mbmpo.mbmpo import resources

    config = {"log_level": ("ERROR", "INFO", "DEBUG")[min(verbose, 2)]} | trial.config
    # Left to itself, Tune would import every one of RLlib's algorithms to find this one.
    kind, asked = ALGORITHMS[experiment.run]()
    tune.register_trainable(experiment.run, kind)
    if experiment.run not in TUNE_NAMES:  # MBMPO does this itself, wherever it runs.
        asked.update_from_dict(config)
        if changes := resources.shrunk(asked, resources.whole_cluster(), in_trial=True):
            warn(resources.describe(asked, changes))
            config |= changes
    score = experiment.checkpoint_score_attr
    return tune.Experiment(
        experiment.name,
        experiment.run,
        config=config,
        stop=experiment.stop,
        storage_path=location_of(experiment.local_dir),
        checkpoint_config=tune.CheckpointConfig(
            num_to_keep=experiment.keep_checkpoints_num,
            checkpoint_score_attribute=score and score.removeprefix("min-"),
            checkpoint_score_order="min" if score and score.startswith("min-") else "max",
            checkpoint_frequency=experiment.checkpoint_freq,
            checkpoint_at_end=experiment.checkpoint_at_end,
        ),
        trial_dirname_creator=lambda _: trial.folder,
        max_failures=experiment.max_failures,
        restore=trial.restore and str(trial.restore),
    )


def _cause(trial: Any) -> str:
    """Finds our own message inside Ray's wrappers. Any other error keeps its traceback."""
    error = trial.get_pickled_error()
    text = str(error) if error else trial.get_error() or "The trial's process died."
    for kind in (InputError, TrainingError):
        _, found, message = str(text).rpartition(f"{kind.__module__}.{kind.__name__}: ")
        if found:
            return message.strip()
    return str(text).strip()
