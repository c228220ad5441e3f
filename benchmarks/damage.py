"""Flips a bit in a run's file, or cuts it short, and sees what loading the run then does.

python -m benchmarks.damage
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.checkpoint import Checkpoint

TRIES = 200


def outcome_of_damage(run: Path, load: Callable[[Path], Trainer], rng: np.random.Generator) -> str:
    """Damages one file, loads the run, and mends the file again."""
    expected = Checkpoint.of(load(run)._run)
    suffixes = sorted({path.suffix for path in run.rglob("*") if path.is_file()} - {""})
    files = sorted(run.rglob(f"*{rng.choice(suffixes)}"))
    path = files[rng.integers(len(files))]
    content = path.read_bytes()
    # A third of the hits go to a file's end, where an archive has the list of its members.
    place = rng.integers(max(0, len(content) - 3_000) if rng.random() < 1 / 3 else 0, len(content))
    flipped = bytes([content[place] ^ (1 << rng.integers(8))])
    path.write_bytes(content[:place] + (flipped + content[place + 1 :]) * (rng.random() < 0.6))
    try:
        found = Checkpoint.of(load(run)._run)
    except InputError as error:
        return "named" if str(path) in str(error) else f"not named: {error}"
    finally:
        for renamed in path.parent.glob(path.name.partition(".")[0] + ".open.jsonl"):
            renamed.unlink()
        path.write_bytes(content)
    facts = found.description.keys() - {"id", "lineage"}  # Each load begins a branch of its own.
    is_same = all(found.description[key] == expected.description[key] for key in facts)
    if is_same and _agree(found, expected, None):
        return "whole"
    is_last = path == sorted(run.rglob("[0-9]*.jsonl"))[-1]
    is_start = _agree(found, expected, len(found.transitions()))
    return "torn end dropped" if is_last and is_start else f"wrong, after damage to {path.name}"


def _agree(found: Checkpoint, expected: Checkpoint, rows: int | None) -> bool:
    return all(
        np.array_equal(found.arrays[name], array[:rows] if name.startswith("data/") else array)
        for name, array in expected.arrays.items()
        if rows is None or name != "data/truncated"
    )


def main() -> None:
    """Counts the outcomes, for a run of a `Trainer` and one of an `MBMPO`."""
    from rllib_mbmpo import MBMPO

    def from_checkpoint(run: Path) -> Any:
        algo = MBMPO.from_checkpoint(run)
        algo.stop()
        return algo.trainer

    settings = {"env": "Pendulum-v1", "horizon": 50, "num_maml_steps": 2, "seed": 0}
    for name, load in [("Trainer.load", Trainer.load), ("MBMPO.from_checkpoint", from_checkpoint)]:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder).resolve()
            options = settings | {"journal": run}
            learner: Any = Trainer(**options) if load == Trainer.load else MBMPO(options)
            learner.train()
            learner.save(str(run / "checkpoint_0"))
            learner.train()
            rng = np.random.default_rng(0)
            print(name, dict(Counter(outcome_of_damage(run, load, rng) for _ in range(TRIES))))


if __name__ == "__main__":
    main()
