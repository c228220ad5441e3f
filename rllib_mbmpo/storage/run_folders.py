"""How `rllib train` names trial folders, and how a checkpoint is found in them.

A trial's folder is `trial_<start of the run>_<number>`. Each resumption continues in a new one,
with `+1`, `+2` and so on appended, so that nothing written earlier is overwritten. They share the
journal in the first.
"""

import glob
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path

from rllib_mbmpo.config.locations import PathLike
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.segments import PATTERN

TRIAL = re.compile(r"(trial_(\d{8}-\d{6})_\d+)(\+\d+)?")
JOURNAL, RESCUE_FOLDER = "journal", "checkpoint_rescue"
FORMER = ".former-"  # In the name of a checkpoint that a save has put aside.
STAMP = "%Y%m%d-%H%M%S"


def new_stamp(experiment: Path) -> str:
    """Names a run after the present moment, or after the next second that sorts last."""
    latest = latest_stamp(experiment.glob("*"))
    after = datetime.strptime(latest, STAMP) + timedelta(seconds=1) if latest else datetime.min
    return max(datetime.now(), after).strftime(STAMP)


def latest_stamp(folders: Iterable[Path]) -> str | None:
    """Returns the newest run that any of the trial `folders` belongs to."""
    return max((m[2] for folder in folders if (m := TRIAL.fullmatch(folder.name))), default=None)


def trial_folders(experiment: Path, stamp: str, number: int) -> tuple[list[Path], str]:
    """Returns a trial's folders so far, oldest first, and the name of its next one."""
    first = f"trial_{stamp}_{number:03d}"
    folders = _attempts(experiment / first)
    return folders, f"{first}+{_attempt(folders[-1]) + 1}" if folders else first


def _attempts(first: Path) -> list[Path]:
    found = first.parent.glob(f"{glob.escape(first.name)}*")
    return sorted((folder for folder in found if first_folder(folder) == first), key=_attempt)


def _attempt(folder: Path) -> int:
    match = TRIAL.fullmatch(folder.name)
    return int(match[3] or 0) if match else 0


def first_folder(trial: Path) -> Path:
    """Returns the folder of the first attempt at a trial."""
    match = TRIAL.fullmatch(trial.name)
    return trial.with_name(match[1]) if match else trial


def journal_of(trial: Path, setting: str | bool | None) -> Path | None:
    """Returns a trial's journal: in its folder, or under its name in the folder that the user set."""
    if setting is False:
        return None
    first = first_folder(trial)
    return (Path(setting) / first.name if isinstance(setting, str) else first / JOURNAL).resolve()


def checkpoints_beside(journal: Path) -> list[Path]:
    """Returns the folders of a run that may hold a checkpoint, given its journal. Later ones first."""
    runs = [journal, *(_attempts(journal.parent) if journal.name == JOURNAL else [])]
    return [
        path for run in reversed(runs) for path in sorted(run.glob("checkpoint_*"), reverse=True)
    ]


def newest_checkpoint(folders: Iterable[Path]) -> Path | None:
    """Returns the one of `folders` that has come furthest, passing over any that was cut short."""
    ranked = []
    for folder in folders:
        try:
            checkpoint = Checkpoint.read(folder, prefixes=())
        except InputError:
            continue
        progress = checkpoint.progress.iteration, checkpoint.account.sampled_steps
        ranked.append((progress, len(list(folder.iterdir())), folder))
    return max(ranked)[-1] if ranked else None


def find_checkpoint(path: PathLike) -> Path:
    """Returns `path` if it is a checkpoint, or else the newest checkpoint of the run in it."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.name == FILE_NAME or (path / FILE_NAME).exists():
        return path.parent if path.name == FILE_NAME else path
    found = [folder for folder in _holding(path, FILE_NAME) if not folder.match(PATTERN)]
    if not found:
        raise InputError(f"{path} holds no MB-MPO checkpoint (no {FILE_NAME} in it or below it).")
    found = _of_one_trial(path, found)
    return newest_checkpoint(found) or max(found)


def _holding(path: Path, pattern: str) -> list[Path]:
    """Lists the folders below `path` that hold `pattern`, and belong to a run.

    Unfinished saves, former checkpoints and the contents of a checkpoint's own journal are left out.
    """

    def counts(folder: Path) -> bool:
        levels = [path / level for level in (folder / "file").relative_to(path).parents[:-1]]
        return not any(x.name[0] == "." or FORMER in x.name or is_attached(x) for x in levels)

    found = {file.parent for depth in (1, 2, 3) for file in path.glob("*/" * depth + pattern)}
    return sorted(filter(counts, found))


def is_attached(journal: Path) -> bool:
    """Says whether a journal lies in a checkpoint, as it does by default."""
    return journal.name == JOURNAL and (journal.parent / FILE_NAME).exists()


def find_journal(path: PathLike) -> Path | None:
    """Returns the journal of the run whose folder is `path`, or the one that lies in a checkpoint."""
    path = Path(path).expanduser().resolve()
    if path.is_file() or (path / FILE_NAME).exists():
        folder = path.parent if path.is_file() else path
        inside = [found.parent for depth in (0, 1) for found in folder.glob("*/" * depth + PATTERN)]
        return next((journal for journal in inside if FORMER not in journal.name), None)
    path = first_folder(path)
    journals = {path} if any(path.glob(PATTERN)) else set(_holding(path, PATTERN))
    if not journals:
        return _journal_of_newest(path)
    if len(journals) == 1 and not TRIAL.fullmatch(next(iter(journals)).parent.name):
        return journals.pop()
    # The run that counts may be one that has checkpoints and no journal.
    others = [folder for folder in _holding(path, FILE_NAME) if TRIAL.fullmatch(folder.parent.name)]
    chosen = journals & set(_of_one_trial(path, [*journals, *others]))
    if len(chosen) > 1:
        raise InputError(
            f"{path} holds several journals. Name one of: {', '.join(map(str, chosen))}."
        )
    return chosen.pop() if chosen else None


def _journal_of_newest(run: Path) -> Path | None:
    """Returns the journal in a run's newest checkpoint, or one that it was told to keep elsewhere."""
    try:
        folder = find_checkpoint(run)
        setting = Checkpoint.read(folder, prefixes=()).options.get("journal")
    except InputError:
        return None
    places = [journal_of(folder.parent, setting), Path(setting).resolve()] if setting else []
    found = (place for place in [folder / JOURNAL, *places] if place and any(place.glob(PATTERN)))
    return next(found, None)


def _of_one_trial(path: Path, found: list[Path]) -> list[Path]:
    """Keeps the folders in `found` that belong to the latest run. Refuses a run with several trials."""
    if len({folder.parent.parent for folder in found}) == 1:
        stamp = latest_stamp(folder.parent for folder in found) or ""
        found = [folder for folder in found if stamp in folder.parent.name]
    if len({first_folder(folder.parent) for folder in found}) > 1:
        names = ", ".join(sorted({str(folder.parent) for folder in found}))
        raise InputError(f"{path} holds several trials. Name one of: {names}.")
    return found
