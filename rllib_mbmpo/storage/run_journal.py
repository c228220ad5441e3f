"""Keeps a run's journal in step with its checkpoints. Only a save that holds its steps removes it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from filelock import Timeout

from rllib_mbmpo.config.locations import is_remote
from rllib_mbmpo.config.privacy import is_withheld, masked
from rllib_mbmpo.data.journal import OPEN_SUFFIX, JournalFile
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.recorder import Journal
from rllib_mbmpo.errors import InputError, TrainingError, warn
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage import journal_folders
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import LEARNED, Checkpoint
from rllib_mbmpo.storage.journal_folders import HeldFolder, TrackedFolder
from rllib_mbmpo.storage.resuming import Resumption
from rllib_mbmpo.storage.run_folders import JOURNAL, RESCUE_FOLDER
from rllib_mbmpo.storage.segments import About, Extent, Segment, extent_of, places_of

# A folder that the user named, None for the default places, or False for no journal.
JournalSetting = Path | Literal[False] | None
OPTIMISERS = [
    LEARNED + name
    for name in (
        "dynamics.optimiser",
        "dynamics.ensemble.outcomes.optimiser",
        "agent.policy_optimiser",
        "agent.critic_optimiser",
    )
]


class RunJournal(Journal):
    """A run's journal. Nothing is written or locked before the first step or save.

    By default the journal lies in the checkpoint that was last saved or loaded, or else in the state
    folder, and each save removes it. A journal that the user named stays where it is.

    Attributes:
        saved_age: The run's `age` when its state was last saved or loaded.
    """

    def __init__(self, setting: JournalSetting, run: Run) -> None:
        self._run, self._is_on, self._named = run, setting is not False, setting or None
        self._home: TrackedFolder | None = None  # The checkpoint that was last saved or loaded.
        self._held: HeldFolder | None = None
        self._left: tuple[Path, Extent] | None = None  # Our journal, as it was when last seen.
        self._name: str | None = None  # The name of our segment.
        self._about = About("", [], None, None, None)
        self._files = self._booked_files = self.saved_age = 0
        self._file: JournalFile | None = None  # For the records of this process.
        if self._named:
            journal_folders.check_writable(self._named)

    @property
    def folder(self) -> Path | None:
        """The folder that the journal is being written to, if any."""
        return self._held.path if self._held else None

    @property
    def is_unsaved(self) -> bool:
        """Whether the run has a journal, and has changed since it was last saved or loaded."""
        return self._is_on and self._run.age > self.saved_age

    @property
    def _segment(self) -> Segment | None:
        return Segment(self._held.path / self._name) if self._held and self._name else None

    def begin(self) -> None:
        """Makes sure that every booked step is on disk, even if the journal has been deleted."""
        if self._is_on and self._run.recorder.is_behind:
            self._keep_copy()
        elif self._is_on and not self._is_whole():
            held = self._claim()
            if self._name is None and self._lies_at_home() and self._about.checkpoint:
                self._about = replace(self._about, places=[os.pardir], replaces=None)
                self._switch_to(Segment.create(held.path, self._about, None))
            elif not self._is_whole():
                self._keep_copy()
        self._booked_files = self._files

    def _is_whole(self) -> bool:
        if (segment := self._segment) is None or not segment.folder.exists():
            return False
        places = self._about.places
        return not places or any(
            is_remote(place) or (segment.folder.parent / place / FILE_NAME).exists()
            for place in places
        )

    def new_file(self) -> Path | None:
        """Returns a name that sorts after all earlier ones, or None if nothing is journalled."""
        if (segment := self._segment) is None:
            return None
        self._close_file()
        self._files += 1
        return segment.folder / f"{self._files:09d}{OPEN_SUFFIX}"

    def own_file(self) -> JournalFile | None:
        """Calls `begin`, and returns the open file for the steps that this process takes."""
        self.begin()
        if (self._file is None or self._file.is_closed) and (path := self.new_file()):
            self._file, self._booked_files = JournalFile(path), self._files
        return self._file if self._is_on else None

    def _close_file(self) -> None:
        if self._file:
            self._file.close()

    def follow(self, restored: Checkpoint, resumed: Resumption | None, source: Path | None) -> None:
        """Notes that the run now continues from `restored`, which was read in the folder `source`."""
        self.release()
        self._left = self._name = None
        self._settle_at(restored, source)
        self._about = replace(self._about, origin=restored.id)
        if resumed is None:
            return
        journal = resumed.segment.folder.parent
        if journal == self._named or (self._named is None and resumed.is_default):
            self._left, self._name = (journal, resumed.extent), resumed.segment.folder.name
            self._about = resumed.about

    def _settle_at(self, checkpoint: Checkpoint, folder: Path | None) -> None:
        self._home, self.saved_age = TrackedFolder(folder) if folder else None, self._run.age
        self._about = About(checkpoint.id, [], None, checkpoint.id, self._about.origin)

    def _lies_at_home(self) -> bool:
        return self._home is not None and self.folder == self._home.path / JOURNAL

    @interrupts.held(firmly=True)  # Otherwise a lock could be taken, and forgotten.
    def _claim(self) -> HeldFolder:
        """Locks and returns the journal's folder: the former one, the run's usual one, or a new one."""
        if self._held and not self._held.path.exists():
            self.release()
        self._take_up()
        if self._held is None:
            self._held, self._name = self._first_choice(), None
        if self._held is None:
            self._held = HeldFolder.in_state_folder()
            self._give_up_name(f"This one's steps go to {self._held.path}, until it is saved.")
        return self._held

    def _give_up_name(self, outcome: str) -> None:
        if self._named:
            warn(f"The journal {self._named} is in use by another run. {outcome}")
            self._named = None

    @interrupts.held(firmly=True)
    def _take_up(self) -> None:
        """Locks the journal that was resumed or closed, unless another run has written to it since."""
        if self._left is None:
            return
        (journal, extent), held = self._left, None
        with suppress(OSError):
            held = HeldFolder(journal) if journal.exists() else None
        if held and extent_of(journal) != extent:
            held.release()
            held = None
        try:
            if held and self._name and (held.path / self._name).exists():
                self._files = Segment(held.path / self._name).reopen()
        except OSError:  # Nothing has changed, so the next call tries again.
            if held:
                held.release()
            raise
        self._held, self._left = held, None
        if (segment := self._segment) and segment.folder.exists():
            for other in Segment.all_in(journal):  # What a kill during a save has left.
                if other.folder.name == self._about.replaces or other.folder > segment.folder:
                    other.delete()
            return
        self._name = None
        if held is None and journal.exists():
            self._give_up_name("This one's steps go to a journal of its own.")

    def _first_choice(self) -> HeldFolder | None:
        if self._named:
            try:
                return HeldFolder(self._named)
            except Timeout:
                return None
            except OSError as error:
                raise TrainingError(f"Cannot write the journal {self._named}: {error}.") from None
        with suppress(OSError, InputError):
            if self._home and Checkpoint.read(self._home.path, ()).id in self._about.saves:
                held = HeldFolder(self._home.path / JOURNAL)
                if not Segment.all_in(held.path):
                    return held
                held.release()
        return None

    @contextmanager
    def handing_over(
        self, checkpoint: Checkpoint, location: str | None, is_rescue: bool = False
    ) -> Iterator[None]:
        """Surrounds the save of the run's present state, and then drops the steps that it holds.

        Args:
            checkpoint: What is being saved.
            location: Where to: a path or a URI; "" for the trial's folder; or None for a place that
                we could not read again, so that the journal needs a copy.
            is_rescue: Whether the user did not ask for this save.
        """
        self._take_up()
        if self._named or (is_rescue and self._is_on):
            self._claim()
        target = Path(location).resolve() if location and not is_remote(location) else None
        is_home = target is not None and self.folder == target / JOURNAL
        is_stepping = self._run.collector.is_stepping  # A signal's handler may save meanwhile.
        stays = self._held and (self._named or is_rescue or is_stepping)
        if (stays or is_home) and self._segment is None:
            self._keep_copy()  # If the save is cut short, a reader falls back on this one.
        # Until this has ended, it is not known which checkpoint is there and which segment follows it.
        recorder, before = self._run.recorder, self._about
        recorder.is_behind = True
        self._about = replace(before, failed_saves=[*before.failed_saves, checkpoint.id])
        try:
            if stays or is_home:
                is_last = (self._named or is_home) and not is_rescue
                needs_copy = is_stepping or (target is None and is_withheld(masked(location)))
                with self._next_segment(checkpoint, None if needs_copy else location, is_last):
                    yield
            else:
                yield
        except BaseException as error:
            if self._segment:
                error.add_note(f"The real steps are still in the journal {self.folder}")
            raise
        self.saved_age = self._run.age
        if not stays:
            self._remove()
            self._settle_at(checkpoint, target)
        recorder.is_behind = False

    @contextmanager
    def _next_segment(
        self, checkpoint: Checkpoint, location: str | None, is_last_save: object
    ) -> Iterator[None]:
        """Creates the next segment before a save, and deletes the last segment only after the save.

        So a kill at any moment leaves a segment whose checkpoint is whole.
        """
        old, journal = self._segment, self._claim().path
        about = About(
            checkpoint.id,
            places_of(location, journal) if location else [],
            old.folder.name if old else None,
            checkpoint.id if is_last_save else self._about.last_save,
            self._about.origin,
            [] if is_last_save else self._about.failed_saves,
        )
        if old is None and (last := Segment.all_in(journal)[-1:]) and last[0].files:
            warn(f"This run does not continue from the steps in {last[0].folder}. They stay there.")
        is_stepping = old and self._run.collector.is_stepping
        unbooked = old.files_after(self._booked_files) if old and is_stepping else []
        new = Segment.create(journal, about, checkpoint if location is None else None, unbooked)
        try:
            yield
            new.force_to_disk()
        except BaseException:
            if old is None:  # Otherwise both stay, as after a kill: the save may have got through.
                new.delete()
            raise
        self._about = about
        self._switch_to(new)
        for other in Segment.all_in(journal):
            if other == old or (other != new and other.is_empty):
                other.delete()

    def _switch_to(self, new: Segment) -> None:
        self._name = new.folder.name
        self._close_file()

    def _keep_copy(self) -> None:
        """Starts a segment with a copy of the present state. An unsaved run's copy has no optimisers."""
        copy, state, recorder = Checkpoint.of(self._run), self._run.held.state, self._run.recorder
        if not (state.dynamics.findings.fits or state.agent.record.updates):
            copy = copy.without(LEARNED)  # The seed gives the same networks again.
        elif self._about.last_save is None:
            copy = copy.without(*OPTIMISERS)
        recorder.is_behind = True
        with self._next_segment(copy, None, is_last_save=False):
            pass
        recorder.is_behind = False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Surrounds a change other than a step, such as an added log, and then journals the whole state.

        A run with no journal or checkpoint yet is not copied, since its user still has the logs.
        """
        recorder, age = self._run.recorder, self._run.age
        was_behind, recorder.is_behind = recorder.is_behind, True
        try:
            yield
        finally:
            recorder.is_behind = was_behind or self._run.age > age
        if recorder.is_behind and self.is_begun:
            self.begin()

    @property
    def is_begun(self) -> bool:
        """Whether the run has been saved or loaded, or has journalled a step."""
        return bool(self._held or self._left or self._about.last_save)

    def rescue_folder(self) -> Path | None:
        """Returns the journal's folder, in which to save a run that was cut short."""
        return self._claim().path if self._is_on else None

    def _remove(self) -> None:
        self._close_file()
        if self._held:
            self._held.remove(RESCUE_FOLDER)
        self._held = self._name = None

    def release(self, has_died: bool = False) -> None:
        """Unlocks the journal, and deletes nothing. If the run goes on after all, so does the journal."""
        self._close_file()
        if self._held:
            self._left = self._held.path, extent_of(self._held.path)
            if not has_died:
                journal_folders.silence(self._held.path)
            self._held.release()
            self._held = None
