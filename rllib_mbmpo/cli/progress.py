"""Prints one line per iteration."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

from ray.tune import Callback

from rllib_mbmpo.cli.bar import Bar, share_done
from rllib_mbmpo.diagnostics.results import flattened
from rllib_mbmpo.mbmpo.tuning import check_result_keys

COLUMNS = (
    ("iteration", "training_iteration", ",.0f"),
    ("real steps", "num_real_steps_lifetime", ",.0f"),
    ("return", "env_runners/episode_return_mean", ".5g"),
    ("evaluation", "evaluation/env_runners/episode_return_mean", ".5g"),
    ("model error", "dynamics/validation_error", ".2g"),
    ("seconds", "time_total_s", ".0f"),
)
# RLlib's own algorithms report these only once an episode has ended or learning has begun.
LATE_KEYS = (
    "env_runners/episode_len_mean",
    "env_runners/episode_return_max",
    "env_runners/episode_return_mean",
    "env_runners/episode_return_min",
    "env_runners/num_episodes_lifetime",
)


class ProgressTable(Callback):
    """Shows each result, and checks that the keys which Tune waits for can come."""

    def __init__(
        self, labels: Mapping[str, str], watched: list[str], stop: Mapping[str, float], bar: Bar
    ) -> None:
        self._labels, self._watched, self._stop, self._bar = labels, watched, stop, bar
        self._shares: dict[str, float] = {}
        self._has_header = False

    def on_trial_result(
        self, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        """Moves the bar, and prints a row."""
        cap = {"num_real_steps_lifetime": trial.config.get("max_real_steps")}
        self._shares[trial.trial_id] = max(share_done(result, self._stop), share_done(result, cap))
        if done := sum(self._shares.values()):
            self._bar.show(done / len(trials))
        flat = flattened({key: value for key, value in result.items() if key != "config"})
        flat.setdefault("num_real_steps_lifetime", flat.get("num_env_steps_sampled_lifetime", 0))
        if not self._has_header:
            if chosen := flat.get("chosen_settings"):
                print(textwrap.fill(f"Chosen for this env: {chosen}", 100, subsequent_indent="  "))
            print("".join(f"{title:>13}" for title, _, _ in COLUMNS))
            self._has_header = True
        if flat.get("timers/evaluation_s") == 0:  # No evaluation ran, so its return is an old one.
            shown = flat | {"evaluation/env_runners/episode_return_mean": math.nan}
        else:
            shown = flat
        values = [(shown.get(key, math.nan), style) for _, key, style in COLUMNS]
        cells = ["-" if math.isnan(value) else format(value, style) for value, style in values]
        label = self._labels[trial.storage.trial_dir_name]
        print(("".join(f"{cell:>13}" for cell in cells) + f"  {label}").rstrip(), flush=True)

        late = [*LATE_KEYS, *(key for key in self._watched if key.startswith("learners/"))]
        if trial.config.get("evaluation_interval"):
            late += [f"evaluation/{key}" for key in LATE_KEYS]
            late += [
                key for key in self._watched if key.startswith("evaluation/") and _is_custom(trial)
            ]
        check_result_keys(self._watched, [*flat, *late])


def _is_custom(trial: Any) -> bool:
    return any(v for key, v in trial.config.items() if key.startswith(("callbacks", "custom_eval")))
