"""Lets a cluster's other nodes use the modules and the checkpoint that a trial starts from."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from ray import cloudpickle, tune

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.cli.trials import TrialPlan
from rllib_mbmpo.env.making import find_creator
from rllib_mbmpo.storage.stored_settings import FUNCTIONS


def send_local_code(config: dict[str, Any]) -> None:
    """Has what `config` names in text travel as code, in place of a name to import."""
    config |= {
        k: pkgutil.resolve_name(config[k]) for k in FUNCTIONS if isinstance(config.get(k), str)
    }
    creator = find_creator(config["env"]) if isinstance(config.get("env"), str) else None
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], vars(module).get("__file__") if module else None
        places = (Path.cwd() / top, Path.cwd() / f"{top}.py")
        if file and top != "rllib_mbmpo" and any(Path(file).is_relative_to(p) for p in places):
            cloudpickle.register_pickle_by_value(module)
    if creator:
        tune.register_env(config["env"], creator)


class RemoteRestores(tune.Callback):
    """Gives each trial the URI, in place of the copy that only this node has."""

    def __init__(self, plans: list[TrialPlan]) -> None:
        self._uris = {plan.folder: plan.restore_uri for plan in plans}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Runs before Tune restores the trial."""
        if uri := self._uris[trial.storage.trial_dir_name]:
            ray_hooks.restore_from(trial, uri)
