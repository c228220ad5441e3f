"""Where an algorithm keeps its journal, and what a checkpoint that Tune hands it means."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage import run_folders
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import checkpoint_at, is_remote
from rllib_mbmpo.storage.resuming import Resumption
from rllib_mbmpo.storage.run_journal import JournalSetting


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
