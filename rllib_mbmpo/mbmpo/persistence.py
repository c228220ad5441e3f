"""Saves and restores an `MBMPO` with its journal, under Tune's retries and clones too."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rllib_mbmpo.config.locations import is_remote, location_of
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.journal import force_to_disk
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.mbmpo import rllib_files, validation
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.tuning import IS_CLONE
from rllib_mbmpo.persistence import Persistence, journal_setting
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage import journal_folders, run_folders
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import checkpoint_at
from rllib_mbmpo.storage.resuming import Resumption, resumption
from rllib_mbmpo.storage.run_folders import RESCUE_FOLDER
from rllib_mbmpo.storage.run_journal import JournalSetting

COMPONENT = "mbmpo"
LAST_ATTEMPT_S = 60.0  # Ray may take this long to end the process of a trial that is retried.


@dataclass(frozen=True)
class Trial:
    """Where Tune stores a trial.

    Attributes:
        folder: The trial's folder on `filesystem`.
        filesystem: A pyarrow filesystem.
        experiment: The experiment's folder on `filesystem`.
        staging: The trial's working folder on this node.
    """

    folder: str
    filesystem: Any
    experiment: str
    staging: str

    @property
    def is_local(self) -> bool:
        """Whether the trial's folder is on a local file system."""
        return not is_remote(self.folder, self.filesystem)

    def is_retry(self, path: str, filesystem: Any, resumed: Resumption) -> bool:
        """Says whether Tune, in restoring `path`, means this trial to go on from where it was.

        True if `path` is one of the trial's own checkpoints, or the checkpoint that it started from.
        Any other checkpoint means that a scheduler is cloning another trial.
        """
        first = run_folders.first_folder
        is_own = first(Path(path).parent) == first(Path(self.folder))
        if is_own and self.is_local:
            return True
        try:
            with checkpoint_at(path, filesystem) as folder:
                named = Checkpoint.read(folder, prefixes=())
        except InputError:
            return is_own
        if is_own:  # The trial may have come further on another node meanwhile.
            return named.account.real_steps <= resumed.checkpoint.account.real_steps
        return named.id in (resumed.about.origin, resumed.about.checkpoint)


def journal_folder(settings: Settings, trial: Trial | None) -> JournalSetting:
    """Returns where the journal is. A cloud store cannot be appended to, so there it is on the node."""
    if trial is None or settings.journal is False:
        return journal_setting(settings)
    return run_folders.journal_of(
        Path(trial.folder if trial.is_local else trial.staging), settings.journal
    )


def run_in_journal(journal: JournalSetting, trial: Trial | None) -> Resumption | None:
    """Returns the run that an algorithm's journal holds, so that a retry needs no checkpoint."""
    if trial and journal:
        journal_folders.is_live(journal, LAST_ATTEMPT_S)
    return resumption(journal) if journal else None


class AlgorithmPersistence(Persistence):
    """Adds RLlib's files to each checkpoint, and knows Tune's retries and clones."""

    def __init__(
        self, algorithm: Any, run: Run, config: MBMPOConfig, wanted: Settings, trial: Trial | None
    ) -> None:
        """`config` is as the user gave it, and `wanted` are its settings on this cluster."""
        super().__init__(
            run, journal_folder(wanted, trial), wanted, validation.given_by_user(config)
        )
        self._algorithm, self._trial, self._is_clone = algorithm, trial, bool(config.get(IS_CLONE))
        # In a trial, Tune says how to resume.
        self.how_to_resume = None if trial else "MBMPO.from_checkpoint"
        self._found: Resumption | None = None  # In the journal; until the first step or save.

    def start(self, resumed: Resumption | None) -> None:
        """Goes on with the run in the journal, or begins a new one. Tune may restore that run again."""
        self._found = resumed
        super().start(resumed)

    def restore(
        self, checkpoint: Checkpoint, resumed: Resumption | None, source: Path | None = None
    ) -> None:
        """Goes on from `checkpoint`. A retried trial that began there goes on from its journal."""
        if resumed is None and self._trial and (own := self._found):
            if checkpoint.id in (own.about.origin, own.about.checkpoint):
                checkpoint, resumed = own.checkpoint, own
        super().restore(checkpoint, resumed, source)
        # A clone would otherwise repeat its source's episodes.
        if self._trial and self._is_clone and resumed is None:
            held = self.run.held
            seed = zlib.crc32(f"{held.settings.seed} {Path(self._trial.folder).name}".encode())
            held.settings = replace(held.settings, seed=seed)
        self._algorithm.follow_run()

    @contextmanager
    def to_restore(self, source: Any) -> Iterator[tuple[Path, Resumption | None]]:
        """Yields a checkpoint's folder and its journal. A retried trial goes on from its own journal."""
        (path, filesystem), own = rllib_files.place_of(source), self._found
        if self._trial and own and self._trial.is_retry(path, filesystem, own):
            if rllib_files.are_in(own.checkpoint):  # Tune may name an older one, or a damaged one.
                path, filesystem = own.location, None
            with checkpoint_at(path, filesystem) as folder:
                yield folder, own
        else:
            with rllib_files.opened(path, filesystem) as opened:
                yield opened

    def save_by_tune(self, save: Callable[[], Any]) -> Any:
        """Calls Tune's `save`. In a trial, the checkpoint is safe only once Tune has stored it."""
        if (trial := self._trial) is None:
            return save()
        state = Checkpoint.of(self.run)
        with self._handing_over(state, "" if trial.is_local else None, is_rescue=False):
            saved = save()
            if trial.is_local:
                stored = Path(saved.checkpoint.path)
                force_to_disk(*stored.rglob("*"), stored, stored.parent)
        return saved

    def write(self, path: Any, filesystem: Any, state: Any = None, is_rescue: bool = False) -> str:
        """Writes `state`, by default the present one, and returns where."""
        with self.run.exclusive():
            rest = dict(state or self._algorithm.get_state())
            ours, location = rest.pop(COMPONENT), location_of(path, filesystem)
            journal: AbstractContextManager[None] = nullcontext()
            # An older state holds none of the journal's steps, and Tune's saves take a trial's.
            if is_rescue or not (state or self._trial):
                is_readable = filesystem is None or not is_remote(path, filesystem)
                journal = self._handing_over(ours, location if is_readable else None, is_rescue)
            with journal, self.staging(ours, location, filesystem) as folder:
                rllib_files.write(self._algorithm, folder, rest)
                ours.write(folder, rllib_files=True)
        return location

    def _handing_over(
        self, state: Checkpoint, location: str | None, is_rescue: bool
    ) -> AbstractContextManager[None]:
        self._found = None
        return self.journal.handing_over(state, location, is_rescue)

    def rescue(self) -> str:
        """Saves a run that was cut short in its trial's folder, or else beside its journal."""
        trial = self._trial
        run = trial.folder if trial else self.journal.rescue_folder() or self._algorithm.logdir
        return self.write(f"{run}/{RESCUE_FOLDER}", trial and trial.filesystem, is_rescue=True)

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """Saves the run if an error or a signal ends the block. In a trial, Ctrl-C becomes an error."""
        self._found = None
        try:
            with super().rescuing():
                yield
        except KeyboardInterrupt:
            if self._trial:  # Ray would take this exception for a cancelled task.
                raise TrainingError("The trial was interrupted, and its steps are saved.") from None
            raise
