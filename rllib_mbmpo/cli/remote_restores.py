"""Lets a trial on any node read the remote checkpoint that it starts from."""

from typing import Any

from ray import tune

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.cli.trial_plans import TrialPlan


class RemoteRestores(tune.Callback):
    """Gives each trial the URI, in place of the copy that only this node has."""

    def __init__(self, plans: list[TrialPlan]) -> None:
        self._uris = {plan.folder: plan.restore_uri for plan in plans}

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        """Runs before Tune restores the trial."""
        if uri := self._uris[trial.storage.trial_dir_name]:
            ray_hooks.restore_from(trial, uri)
