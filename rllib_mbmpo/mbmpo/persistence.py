"""Where an algorithm keeps its journal, when its saves take over those steps, and when a restore does."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rllib_mbmpo.config.options import with_seed
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.entries import check_name_order
from rllib_mbmpo.data.journal import force_to_disk
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.mbmpo import rllib_files, validation
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.tuning import IS_CLONE
from rllib_mbmpo.storage import journal_folders, run_folders
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import checkpoint_at, is_remote, location_of
from rllib_mbmpo.storage.resuming import Resumption, resumption, warn_of_resumption
from rllib_mbmpo.storage.run_folders import RESCUE_FOLDER
from rllib_mbmpo.storage.run_journal import JournalSetting, rescuing
from rllib_mbmpo.trainer import Trainer

COMPONENT = "mbmpo"
LAST_ATTEMPT_S = 60.0  # Ray may take this long to end the process of a trial that is retried.


@dataclass(frozen=True)
class Trial:
    """Where Tune stores a trial.

    Attributes:
        folder: Its folder on `filesystem`.
        filesystem: A pyarrow filesystem.
        experiment: Its experiment's folder there.
        staging: Its working folder on this node.
    """

    folder: str
    filesystem: Any
    experiment: str
    staging: str

    @property
    def is_local(self) -> bool:
        """Whether its folder is a path here."""
        return not is_remote(self.folder, self.filesystem)

    def is_retry(self, path: str, filesystem: Any, resumed: Resumption) -> bool:
        """Says whether Tune, in restoring `path`, means this trial to go on from where it was.

        It does if that is one of the trial's own checkpoints, or the one that the trial set out from.
        Any other is a clone's.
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
            return named.counters.real_steps <= resumed.checkpoint.counters.real_steps
        return named.id in (resumed.about.origin, resumed.about.checkpoint)


def journal_folder(settings: Settings, trial: Trial | None) -> JournalSetting:
    """Returns where the journal is. A cloud store cannot be appended to, so there it is on the node."""
    if trial is None or settings.journal is False:
        return (
            Path(settings.journal).resolve()
            if isinstance(settings.journal, str)
            else settings.journal
        )
    return run_folders.journal_of(
        Path(trial.folder if trial.is_local else trial.staging), settings.journal
    )


class Persistence:
    """An algorithm that is built on a journal continues it, so a retry needs no checkpoint.

    Attributes:
        settings: Those that a restored run goes on with.
        given: Labels those that the user set.
        journal: The journal's folder; None for the default places, or False.
        seed: The run's seed, which is needed before its env is built.
    """

    def __init__(
        self,
        algorithm: Any,
        config: MBMPOConfig,
        trial: Trial | None,
        opening: Checkpoint | None,
        on_restore: Callable[[], None],
    ) -> None:
        """Reads the journal, unless the algorithm is being built to open the checkpoint `opening`."""
        self._algorithm, self._trial, self._on_restore = algorithm, trial, on_restore
        self.settings, self.given = (
            validation.settings_of(config),
            validation.given_by_user(config),
        )
        self.journal = journal_folder(self.settings, trial)
        self._is_clone = bool(config.get(IS_CLONE))
        self._is_opening = opening is not None
        self._readings: list[
            Any
        ] = []  # Kept until training begins, for a restore to add them again.
        if trial and self.journal:
            journal_folders.is_live(self.journal, LAST_ATTEMPT_S)
        # What the journal held at the start. It is forgotten with the first step or save.
        self._found = resumption(self.journal) if self.journal and not opening else None
        earlier = self._found.checkpoint if self._found else opening
        self.seed = (earlier.settings if earlier else with_seed(self.settings)).seed

    @property
    def _trainer(self) -> Trainer:
        trainer: Trainer = self._algorithm.trainer
        return trainer

    def start(self) -> None:
        """Fills a new trainer: from the journal, or else with `initial_data`."""
        if self._found:
            self.take_over(self._found.checkpoint, self._found)
            if self._trial is None:
                warn_of_resumption(self._found)
        elif not self._is_opening:
            check_name_order(self._trainer._loop.agent.obs, self._trainer._loop.agent.action)
            self._readings = self._trainer._read_logs(self.settings.initial_data)
            self._trainer._add(self._readings)
        if self._trial is None:
            journal_folders.announce_left_behind(self.journal or None)

    def take_over(
        self, checkpoint: Checkpoint, resumed: Resumption | None, source: Path | None = None
    ) -> None:
        """Continues from `checkpoint`; or from a retried trial's journal, if that set out from it."""
        if resumed is None and self._trial and (own := self._found):
            if checkpoint.id in (own.about.origin, own.about.checkpoint):
                checkpoint, resumed = own.checkpoint, own
        self._trainer._restore(checkpoint, resumed, source, self.settings, self.given)
        if (
            self._trial and self._is_clone and resumed is None
        ):  # Or it would repeat its source's episodes.
            agent = self._trainer._loop.agent
            seed = zlib.crc32(f"{agent.seed} {Path(self._trial.folder).name}".encode())
            agent.settings = replace(agent.settings, seed=seed)
        if not self._readings and checkpoint.lacks_log(self.settings):
            self._readings = self._trainer._read_logs(self.settings.initial_data)
        self._trainer._add(self._readings)
        self._on_restore()

    @contextmanager
    def to_restore(self, source: Any) -> Iterator[tuple[Path, Resumption | None]]:
        """Like `rllib_files.opened`, but knows when Tune is only retrying this trial."""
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
        state = Checkpoint.of(self._trainer._loop)
        with self._handing_over(state, "" if trial.is_local else None, is_rescue=False):
            saved = save()
            if trial.is_local:
                stored = Path(saved.checkpoint.path)
                force_to_disk(*stored.rglob("*"), stored, stored.parent)
        return saved

    def write(self, path: Any, filesystem: Any, state: Any = None, is_rescue: bool = False) -> str:
        """Writes `state`, by default the present one, and returns where."""
        with self._trainer._loop.exclusive():
            rest = dict(state or self._algorithm.get_state())
            ours, location = rest.pop(COMPONENT), location_of(path, filesystem)
            journal: AbstractContextManager[None] = nullcontext()
            # An older state holds none of the journal's steps, and Tune's saves take a trial's.
            if is_rescue or not (state or self._trial):
                is_readable = filesystem is None or not is_remote(path, filesystem)
                journal = self._handing_over(ours, location if is_readable else None, is_rescue)
            with journal, self._trainer._staging(ours, location, filesystem) as folder:
                rllib_files.write(self._algorithm, folder, rest)
                ours.write(folder, rllib_files=True)
        return location

    def _handing_over(
        self, state: Checkpoint, location: str | None, is_rescue: bool
    ) -> AbstractContextManager[None]:
        self._found = None
        return self._trainer._journal.handing_over(state, location, is_rescue)

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """Surrounds an iteration. If it is cut short, the run is saved in its folder."""
        self._found, self._readings, trial = None, [], self._trial
        loop, journal = self._trainer._loop, self._trainer._journal

        def save() -> str:
            run = trial.folder if trial else journal.rescue_folder() or self._algorithm.logdir
            return self.write(f"{run}/{RESCUE_FOLDER}", trial and trial.filesystem, is_rescue=True)

        try:
            with rescuing(loop, journal, save, None if trial else "MBMPO.from_checkpoint"):
                yield
        except KeyboardInterrupt:
            if trial:  # Ray would take this exception for a cancelled task.
                raise TrainingError("The trial was interrupted, and its steps are saved.") from None
            raise
