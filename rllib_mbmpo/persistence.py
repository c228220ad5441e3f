"""How a run starts, resumes, is saved and is rescued. `Trainer` and `MBMPO` both go through it."""

from __future__ import annotations

import sys
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_mbmpo.config.locations import PathLike, location_of
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.config.sources import sources_of
from rllib_mbmpo.data.entries import check_name_order
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.errors import warn
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.former import keep_former
from rllib_mbmpo.storage.locations import folder_for
from rllib_mbmpo.storage.resuming import Resumption
from rllib_mbmpo.storage.run_folders import RESCUE_FOLDER
from rllib_mbmpo.storage.run_journal import JournalSetting, RunJournal

if TYPE_CHECKING:
    from rllib_mbmpo.logs.steps import Reading


def journal_setting(settings: Settings) -> JournalSetting:
    """Returns the folder that the user has named for the journal, or else None or False."""
    journal = settings.journal
    return Path(journal).resolve() if isinstance(journal, str) else journal


class Persistence:
    """Keeps a run's real steps and what it has learned on disk.

    Attributes:
        run: The run.
        journal: Holds the steps that its last checkpoint lacks.
    """

    how_to_resume: str | None = "Trainer.load"

    def __init__(
        self, run: Run, journal: JournalSetting, wanted: Settings, given: Collection[str]
    ) -> None:
        """A restored run goes on with the settings `wanted`. `given` labels the user's explicit ones."""
        self.run, self.journal = run, RunJournal(journal, run)
        self._wanted, self._given = wanted, given
        self._initial_logs: list[Reading] = []  # Kept until training, for a restore to add again.
        run.keep_journal(self.journal)
        weakref.finalize(self, _release, self.journal)

    def start(self, resumed: Resumption | None) -> None:
        """Goes on with the run that the journal holds, or else begins with `initial_data`."""
        if resumed:
            self.restore(resumed.checkpoint, resumed)
        else:
            check_name_order(self.run.held.obs, self.run.held.action)
            self._initial_logs = self._read(self._wanted.initial_data)
            self._add(self._initial_logs)

    def restore(
        self, checkpoint: Checkpoint, resumed: Resumption | None, source: Path | None = None
    ) -> None:
        """Goes on from `checkpoint`, which was read in the folder `source`, and adds any new log."""
        with self.run.exclusive():
            checkpoint.restore(self.run, self._wanted, self._given)
            self.journal.follow(checkpoint, resumed, source)
        if (
            not self._initial_logs
            and "initial_data" in self._given
            and checkpoint.lacks_log(self._wanted)
        ):
            self._initial_logs = self._read(self._wanted.initial_data)
        self._add(self._initial_logs)

    def add_data(self, given: Any) -> int:
        """Adds the steps of the logs `given` that the run lacks, and counts them."""
        return self._add(self._read(given))

    def _read(self, given: Any) -> list[Reading]:
        if given is None:
            return []
        from rllib_mbmpo.logs import adding  # pandas is slow to import.

        return adding.read(sources_of(given), self.run.held, self.run.simulator)

    def _add(self, readings: list[Reading]) -> int:
        if not readings:
            return 0
        from rllib_mbmpo.logs import adding

        with self.run.exclusive(), self.journal.changing():
            held = self.run.held
            held.watch()
            added = adding.add(readings, held.ledger.dataset, held.obs.columns)
            held.watch(is_logged=True)
        return added

    def save(self, folder: PathLike, is_rescue: bool = False) -> str:
        """Writes a checkpoint into `folder`, drops the journal that it replaces, and returns its path."""
        with self.run.exclusive():
            checkpoint, location = Checkpoint.of(self.run), location_of(folder)
            with (
                self.journal.handing_over(checkpoint, location, is_rescue),
                self.staging(checkpoint, location) as local,
            ):
                checkpoint.write(local)
        return location

    def staging(
        self, checkpoint: Checkpoint, location: str, filesystem: Any = None
    ) -> AbstractContextManager[Path]:
        """Gives a folder for the files of `checkpoint`, which then replace those at `location`."""
        keep = partial(keep_former, checkpoint, location, filesystem, self.journal.folder)
        return folder_for(location, filesystem, keep)

    def rescue(self) -> str:
        """Saves a run that was cut short, beside its journal. Returns the folder to resume from."""
        run = self.journal.rescue_folder() or Path(tempfile.mkdtemp(prefix="mbmpo-"))
        self.save(run / RESCUE_FOLDER, is_rescue=True)
        return str(run)

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """Saves the steps, logs and learning that an error or a signal in the block would lose."""
        run, self._initial_logs = self.run, []
        with run.lock():
            try:
                with interrupts.deferred():
                    yield
            except Exception as error:
                if run.age > self.journal.saved_age:
                    error.add_note(self._try_rescue()[1])
                raise
            except (KeyboardInterrupt, SystemExit):
                try:
                    run.runners.release()
                    run.evaluation_runners.release()
                finally:
                    if run.age > self.journal.saved_age:
                        self._rescue_after_signal()
                raise

    def _rescue_after_signal(self) -> None:
        path, outcome = self._try_rescue()
        if path is None:
            warn(f"Interrupted. {outcome}")
        elif self.how_to_resume:
            warn(f"Interrupted. All real steps are saved. To go on: {self.how_to_resume}({path!r})")

    def _try_rescue(self) -> tuple[str | None, str]:
        try:
            path = self.rescue()
        except Exception as error:
            notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
            return None, f"Saving the real steps taken so far failed too: {error}.{notes}"
        return path, f"All real steps taken so far are saved in {path}"

    def close(self, may_rescue: bool = True) -> None:
        """Brings the journal up to date, and unlocks it. After an exception, the run is saved too."""
        with self.run.exclusive():
            try:
                if may_rescue and sys.exception() and self.journal.is_unsaved:
                    with suppress(Exception):  # The journal still has the steps.
                        self.rescue()
                if self.run.recorder.is_behind and self.journal.is_begun:
                    self.journal.begin()
            finally:
                self.journal.release(has_died=bool(sys.exception()) or _is_crashing())


def _is_crashing() -> bool:
    """Says whether an uncaught exception is ending the program; never at an interactive prompt."""
    is_ending = not threading.main_thread().is_alive()
    return is_ending and hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _release(journal: RunJournal) -> None:
    journal.release(has_died=_is_crashing())
