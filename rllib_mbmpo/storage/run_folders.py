"""How `rllib train` names trial folders, and how a checkpoint is found in them.

A trial's folder is `trial_<start of the run>_<number>`. Each resumption continues in a new one,
with `+1`, `+2` and so on appended, so that nothing written earlier is overwritten.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint, PathLike

TRIAL = re.compile(r"(trial_(\d{8}-\d{6})_\d+)(\+\d+)?")


def new_stamp() -> str:
    """Names a run after the present moment."""
    return datetime.now().strftime("%Y%m%d-%H%M%S")


def latest_stamp(folders: Iterable[Path]) -> str | None:
    """Returns the newest run that any of the trial `folders` belongs to."""
    return max((m[2] for folder in folders if (m := TRIAL.fullmatch(folder.name))), default=None)


def trial_folders(experiment: Path, stamp: str, number: int) -> tuple[list[Path], str]:
    """Returns a trial's folders so far, oldest first, and the name of its next one."""
    first = name = f"trial_{stamp}_{number:03d}"
    folders: list[Path] = []
    while (experiment / name).exists():
        folders.append(experiment / name)
        name = f"{first}+{len(folders)}"
    return folders, name


def newest_checkpoint(folders: Iterable[Path]) -> Path | None:
    """Returns the one of `folders` that has come furthest, passing over any that was cut short."""
    ranked = []
    for folder in folders:
        try:
            checkpoint = Checkpoint.read(folder, prefixes=())
        except InputError:
            continue
        progress = checkpoint.progress.iteration, checkpoint.counters.sampled_steps
        ranked.append((progress, len(list(folder.iterdir())), folder))
    return max(ranked)[-1] if ranked else None


def find_checkpoint(path: PathLike) -> Path:
    """Returns `path` if it is a checkpoint, or else the newest checkpoint of the run in it."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.name == FILE_NAME or (path / FILE_NAME).exists():
        return path.parent if path.name == FILE_NAME else path
    found = [file.parent for depth in (1, 2, 3) for file in path.glob("*/" * depth + FILE_NAME)]
    if not found:
        raise InputError(f"{path} holds no MB-MPO checkpoint (no {FILE_NAME} in it or below it).")
    if len({folder.parent.parent for folder in found}) == 1:
        stamp = latest_stamp(folder.parent for folder in found) or ""
        found = [folder for folder in found if stamp in folder.parent.name]
    trials = {f.parent.parent / TRIAL.sub(r"\1", f.parent.name) for f in found}
    if len(trials) > 1:
        names = ", ".join(sorted({str(folder.parent) for folder in found}))
        raise InputError(f"{path} holds several trials. Name one of: {names}.")
    return newest_checkpoint(found) or max(found)
