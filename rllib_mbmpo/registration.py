"""Makes Tune know "MBMPO", without making every import of this package pay for RLlib's.

Tune looks up unknown names in RLlib's `ALGORITHMS` table, also in later Ray instances. So we add
our entry as soon as anyone imports RLlib: at once if they already have, or else right afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rllib_mbmpo.legacy import TUNE_NAMES

REGISTRY = "ray.rllib.algorithms.registry"


def _load() -> tuple[type, Any]:
    from rllib_mbmpo.mbmpo.mbmpo import MBMPO

    return MBMPO, MBMPO.get_default_config()


def _add_entries(registry: ModuleType) -> None:
    registry.ALGORITHMS.update(dict.fromkeys(TUNE_NAMES, _load))


class _AfterImport(MetaPathFinder):
    """Finds RLlib's registry as usual, and adds our entries once it has been executed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == REGISTRY else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _add_entries(module)

            loader.exec_module = execute_and_register
        return spec


def register() -> None:
    """Adds the entries now, or arranges for it."""
    if REGISTRY in sys.modules:
        _add_entries(sys.modules[REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterImport())
