"""Checks an experiment and expands it into trials, before Ray starts."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.tune.search.variant_generator import format_vars, generate_variants

from rllib_mbmpo import legacy, ray_hooks
from rllib_mbmpo.cli.experiments import Experiment
from rllib_mbmpo.cli.files import local_folder, scratch_folder, uri_of
from rllib_mbmpo.cli.trials import TrialPlan, settle_resumption
from rllib_mbmpo.config.locations import is_remote
from rllib_mbmpo.config.options import check_data_source
from rllib_mbmpo.env.making import find_creator
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.mbmpo import MBMPOConfig, validation
from rllib_mbmpo.mbmpo.tuning import check_our_keys
from rllib_mbmpo.storage import run_folders
from rllib_mbmpo.storage.locations import folder_for
from rllib_mbmpo.storage.resuming import latest_state

MAX_TRIALS = 10_000


def folder_of(experiment: Experiment) -> Path:
    """Returns where an experiment's trials go; for a URI, a copy of what is there."""
    return local_folder(f"{experiment.local_dir.rstrip('/')}/{experiment.name}")


def plan(experiment: Experiment, resume: bool) -> list[TrialPlan]:
    """Refuses what would fail, renames 2023 keys in `experiment`, and lists its trials."""
    if experiment.run not in ALGORITHMS:
        hint = suggestion(experiment.run.upper(), ALGORITHMS)
        raise InputError(
            f"run is {experiment.run!r}, but must be one of {', '.join(ALGORITHMS)}.{hint}"
        )
    parts = re.split(r"[/\\]", experiment.name)
    if ".." in parts or not parts[0] or PureWindowsPath(experiment.name).drive:
        raise InputError(
            f"The experiment's name {experiment.name!r} would lead out of {experiment.local_dir}. "
            "Give a plain name, and choose the folder with --local-dir."
        )
    is_ours, in_store = experiment.run in legacy.TUNE_NAMES, is_remote(experiment.local_dir)
    folder = folder_of(experiment) if resume or not in_store else scratch_folder()
    if not is_ours:
        _rename_keys(experiment)
    stamp = run_folders.latest_stamp(folder.glob("*")) if resume else run_folders.new_stamp(folder)
    if stamp is None:
        raise InputError(
            f"There is no run to resume in {experiment.local_dir if in_store else folder}. Check "
            "--local-dir and the experiment's name, or give a checkpoint to --restore."
        )
    restore = local_folder(experiment.restore) if experiment.restore else None
    start = None
    if restore and is_ours:
        start, resumed = latest_state(restore)
        if resumed is None or not resumed.segment.files:
            restore = Path(resumed.location) if resumed else run_folders.find_checkpoint(restore)
            start = None
    elif restore and not restore.exists():
        raise InputError(f"The checkpoint {restore} does not exist.")

    plans, earlier_folders = [], []
    for number, (label, config) in enumerate(_variants(experiment, stamp)):
        (_check_ours if is_ours else _check_theirs)(experiment, config)
        earlier, name = run_folders.trial_folders(folder, stamp, number)
        trial = TrialPlan(config, label, name, restore, start=start)
        if start is not None:
            trial.restore = folder / name / "checkpoint_restored"
        if is_ours and not in_store:
            trial.journal = run_folders.journal_of(folder / name, config.get("journal"))
        plans.append(trial)
        earlier_folders.append(earlier)
    if resume:
        settle_resumption(plans, earlier_folders, is_ours, experiment.stop)
    return plans


def claim(experiment: Experiment, plans: list[TrialPlan]) -> bool:
    """Creates the trials' folders. Returns False if another run has just taken their name."""
    for index, trial in enumerate(trial for trial in plans if not trial.is_finished):
        if not is_remote(experiment.local_dir):
            try:
                (folder_of(experiment) / trial.folder).mkdir(parents=True, exist_ok=index > 0)
            except FileExistsError:
                if (folder_of(experiment) / trial.folder).is_dir():
                    return False
                raise
        if trial.journal is not None:  # So that a trial with no step yet can be told from a loss.
            trial.journal.mkdir(parents=True, exist_ok=True)
        if trial.start is not None and trial.restore is not None:
            if is_remote(experiment.local_dir):
                run = f"{experiment.local_dir.rstrip('/')}/{experiment.name}"
                trial.restore_uri = f"{run}/{trial.folder}/{trial.restore.name}"
            with folder_for(trial.restore_uri or trial.restore) as folder:
                trial.start.write(folder)
        elif trial.restore is not None:
            trial.restore_uri = uri_of(trial.restore)
    return True


def _variants(experiment: Experiment, stamp: str) -> Iterator[tuple[str, dict[str, Any]]]:
    spec = {"config": experiment.config | {"env": experiment.env}}
    # A resumed search draws the same values.
    rng = np.random.default_rng(zlib.crc32(stamp.encode()))
    try:
        if (
            count := ray_hooks.count_variants(spec, experiment.num_samples)
        ) > MAX_TRIALS or not count:
            raise ValueError(f"it makes {count:,} trials, and the limits are 1 and {MAX_TRIALS:,}")
        for _ in range(experiment.num_samples):
            for chosen, variant in generate_variants(spec, random_state=rng):
                yield format_vars(chosen), variant["config"]
    except Exception as error:
        raise InputError(f"The grid_search cannot be expanded: {error}.") from None


def watched_keys(experiment: Experiment) -> list[str]:
    """Returns the result keys that stopping and keeping checkpoints rely on."""
    score = experiment.checkpoint_score_attr
    return [*experiment.stop, *([score.removeprefix("min-")] if score else [])]


def _check_ours(experiment: Experiment, settings: dict[str, Any]) -> None:
    config = MBMPOConfig().update_from_dict(settings)
    check_data_source(validation.settings_of(config))
    if config.env is not None or config.max_real_steps != 0:
        _check_env(config.env)
    if config.initial_data is not None:
        settings["initial_data"] = config.initial_data
    if isinstance(config.journal, str):
        settings["journal"] = config.journal
    check_our_keys(watched_keys(experiment), config)


def _check_theirs(experiment: Experiment, settings: dict[str, Any]) -> None:
    config = ALGORITHMS[experiment.run]()[1]
    for key in settings:
        if key not in config:
            raise InputError(
                f"{experiment.run} has no setting {key!r}.{suggestion(key, config.keys())}"
            )
    _check_env(settings["env"])
    try:
        config.update_from_dict(settings).validate()
    except (TypeError, ValueError) as error:
        raise InputError(f"{experiment.run} refuses the config: {error}") from None


def _check_env(env: Any) -> None:
    if env is None:
        raise InputError("No env is given. Add --env, or `env:` to the file.")
    find_creator(env)


def _rename_keys(experiment: Experiment) -> None:
    """RLlib's own algorithms know neither the 2023 settings nor the 2023 result keys."""
    results = legacy.RENAMED_RESULTS
    experiment.config = {legacy.RENAMED_KEYS.get(k, k): v for k, v in experiment.config.items()}
    experiment.stop = {results.get(key, key): value for key, value in experiment.stop.items()}
    if score := experiment.checkpoint_score_attr:
        key = score.removeprefix("min-")
        experiment.checkpoint_score_attr = score.replace(key, results.get(key, key))
