"""A planned trial, and where `--resume` picks it up."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage import run_folders
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.resuming import resumption


@dataclass
class TrialPlan:
    """One trial.

    Attributes:
        config: The trial's config, with each search space resolved to a value.
        label: What sets it apart in a search.
        folder: The name of the trial's folder.
        restore: The checkpoint that Tune restores.
        is_finished: Whether a resumed trial has met its stop criteria already.
        resumed_steps: The real steps that it has paid for, if it is resumed.
        journal: The trial's journal, if that is in a local folder.
        start: A state to write to `restore` first, since no checkpoint holds it yet.
        restore_uri: Where other nodes find `restore`, if that is a copy of a remote checkpoint.
    """

    config: dict[str, Any]
    label: str
    folder: str
    restore: Path | None
    is_finished: bool = False
    resumed_steps: int | None = None
    journal: Path | None = None
    start: Checkpoint | None = None
    restore_uri: str | None = None


def settle_resumption(
    plans: list[TrialPlan], earlier: list[list[Path]], is_ours: bool, stop: Mapping[str, float]
) -> None:
    """Points each trial at its last good state, given its `earlier` folders; or refuses."""
    saved = [
        [c for folder in folders for c in sorted(folder.glob("checkpoint_*"))]
        for folders in earlier
    ]
    has_journals = any(trial.journal is not None and trial.journal.is_dir() for trial in plans)
    for trial, checkpoints in zip(plans, saved, strict=True):
        if not is_ours:
            trial.restore = checkpoints[-1] if checkpoints else trial.restore
        elif state := _last_state(trial, checkpoints):
            trial.start, trial.resumed_steps = None, state.account.real_steps
            trial.is_finished = _has_stopped(state, stop)
        elif trial.journal is None or not trial.journal.is_dir():
            name = run_folders.first_folder(Path(trial.folder))
            if has_journals or not any(saved):
                raise InputError(
                    f"{name} has neither a checkpoint nor a journal, so there is nothing to resume. "
                    "Leave out --resume to start a new run."
                )
            warn(f"{name} has no checkpoint, so it starts from zero.")


def _last_state(trial: TrialPlan, checkpoints: list[Path]) -> Checkpoint | None:
    if trial.journal is not None and (resumed := resumption(trial.journal)):
        # The trial takes its journal by itself. Tune is told only of a checkpoint that it saved.
        is_saved = resumed.checkpoint.description["rllib_files"]
        trial.restore = Path(resumed.location) if is_saved else None
        return resumed.checkpoint
    # Without a journal, nothing says what an unreadable checkpoint held. So each must be readable.
    folders = [folder for folder in checkpoints if (folder / FILE_NAME).exists()]
    for folder in folders:
        try:
            Checkpoint.read(folder, prefixes=())
        except InputError as error:
            raise InputError(
                f"{error} To resume from an earlier checkpoint, delete that one."
            ) from None
    whole = [folder for folder in folders if (folder / "algorithm_state.pkl").exists()]
    if (newest := run_folders.newest_checkpoint(whole)) is None:
        return None
    trial.restore = newest
    return Checkpoint.read(newest)


def _has_stopped(state: Checkpoint, stop: Mapping[str, float]) -> bool:
    progress = state.progress
    last = progress.history[-1] if progress.history else {}
    last = last | {"training_iteration": progress.iteration, "time_total_s": progress.time_total_s}
    return any(last.get(key) is not None and last[key] >= value for key, value in stop.items())
