"""The plain values that the core sees, and their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Schedule = tuple[tuple[int, float], ...]
# Each of these has a NAME_schedule, which takes its place if given.
SCHEDULED = ("entropy_coeff", "gamma", "lr")


@dataclass(frozen=True)
class DynamicsSettings:
    """The `dynamics_model` dict; docs/config.md explains each key."""

    ensemble_size: int = 5
    fcnet_hiddens: tuple[int, ...] | None = None
    lr: float = 5e-3
    batch_size: int = 128
    train_steps: int = 500
    train_epochs: int = 500
    valid_split_ratio: float = 0.1
    weight_decay: float = 0.1
    precondition: bool = False
    probabilistic: bool = False


@dataclass(frozen=True)
class NetworkSettings:
    """The `model` dict: the shape of the policy and the critic."""

    fcnet_hiddens: tuple[int, ...] = (64, 64)
    fcnet_activation: str = "relu"
    use_lstm: bool = False
    lstm_cell_size: int = 32
    max_seq_len: int = 4
    lstm_use_prev_action: bool = False
    lstm_use_prev_reward: bool = False


@dataclass(frozen=True)
class MetaSettings:
    """How rollouts are imagined and the policy learns from them."""

    num_maml_steps: int = 30
    maml_optimizer_steps: int = 4
    num_minibatches: int = 4
    inner_adaptation_steps: int = 1
    inner_lr: float = 0.02
    rollout_length: int = 40
    rollouts_per_task: int = 24
    inner_rollouts_per_task: int = 4
    rollouts_per_start: int = 4
    start_recency: float = 1.0
    reset_start_share: float = 0.0
    gamma: float = 0.99
    lambda_: float = 0.97
    lr: float = 3e-3
    critic_lr: float = 6e-3
    precondition_critic: bool = False
    clip_param: float = 0.3
    entropy_coeff: float = 0.06
    min_log_std: float = -2.0
    kl_coeff: float = 0.001
    kl_target: float = 0.05
    grad_clip: float | None = 1.0
    entropy_coeff_schedule: Schedule | None = None
    gamma_schedule: Schedule | None = None
    lr_schedule: Schedule | None = None

    def at(self, steps: int) -> "MetaSettings":
        """Returns the settings that hold once there are `steps` stored steps."""
        current: dict[str, Any] = {}
        for name in SCHEDULED:
            if schedule := getattr(self, f"{name}_schedule"):
                current[name] = float(np.interp(steps, *np.array(schedule).T))
        return replace(self, **current)


@dataclass(frozen=True)
class Settings:
    """Everything that decides what a run learns."""

    seed: int = 0
    num_tasks: int | None = None
    history_length: int = 1
    train_batch_size: int = 200
    max_real_steps: int | None = None
    dynamics: DynamicsSettings = field(default_factory=DynamicsSettings)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    meta: MetaSettings = field(default_factory=MetaSettings)

    @property
    def task_count(self) -> int:
        """The number of tasks: one per ensemble member unless `num_tasks` says otherwise."""
        return self.num_tasks or self.dynamics.ensemble_size

    @property
    def window_length(self) -> int:
        """The number of observations in a state."""
        lstm_length = self.network.max_seq_len if self.network.use_lstm else 1
        return max(self.history_length, lstm_length)


def with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the lists of a JSON or YAML dict into the tuples that settings hold."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {key: frozen(value) for key, value in values.items()}


def settings_from_json(data: Mapping[str, Any]) -> Settings:
    """Undoes `dataclasses.asdict`."""
    kinds = {"dynamics": DynamicsSettings, "network": NetworkSettings, "meta": MetaSettings}
    return Settings(**{**data, **{k: kind(**with_tuples(data[k])) for k, kind in kinds.items()}})
