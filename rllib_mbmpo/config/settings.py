"""Every setting, declared once. The config, its checks and docs/config.md all come from here."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from rllib_mbmpo.config.declaring import (
    NUMERIC,
    Count,
    CountOrZero,
    CustomModel,
    Entries,
    Flag,
    Function,
    Limits,
    Location,
    Moves,
    Names,
    NotNegative,
    Options,
    Periods,
    Positive,
    RateSchedule,
    Share,
    ShareSchedule,
    Targets,
    Units,
    WeightSchedule,
    Widths,
    automatic,
    described,
    setting,
)
from rllib_mbmpo.errors import InputError

# Each of these has a NAME_schedule, which takes its place if given.
SCHEDULED = ("entropy_coeff", "gamma", "lr")
EVALUATION_KEYS = ("env", "env_config", "explore", "horizon", "seed")
DEFAULT_TIMEOUT_S = 600.0
MOST_UNIT_TASKS = 8  # More units share tasks.

Activation = Annotated[
    Literal["elu", "hardswish", "relu", "silu", "swish", "tanh"],
    BeforeValidator(lambda name: str(name).lower()),
]
Space = Annotated[Any, described("a Gymnasium space")]


@dataclass(frozen=True)
class EnvSettings:
    """The env, and what is known about it."""

    env: Annotated[Any, described("an id, a path, a class, a function or an env")] = setting(
        None, "see [your own env](your-env.md#naming-the-env)", "environment"
    )
    env_config: Options = setting({}, "its arguments", "environment")
    horizon: Count | None = setting(
        None, "the most steps of an episode; by default the env's own limit", "environment"
    )
    reward_fn: Function | None = setting(
        None, "of `(obs, action, next_obs)`; by default the env's method, or learned", "environment"
    )
    termination_fn: Function | None = setting(
        None, "of `(next_obs)`; by default the env's method, or learned", "environment"
    )
    dynamics_fn: Function | None = setting(
        None, "[the physics that you know](own-parts.md#known-physics), in torch", "environment"
    )
    units: Units | None = setting(
        None, "[a fleet](fleets.md): what each plant adds to `env_config`", "environment"
    )
    observation_space: Space = setting(
        None, "in place of an env, for [your own loop](own-loop.md) or a log", "environment"
    )
    action_space: Space = setting(None, "likewise", "environment")
    obs_names: Names | None = setting(
        None, "a [name](your-env.md#names) for each flat entry of the observation", "environment"
    )
    action_names: Names | None = setting(None, "and of the action", "environment")
    angles: Periods | None = automatic(
        "the period of each [angle](your-env.md#angles) among the entries, or `{}` for none",
        "environment",
        shape=True,
    )
    mask_actions: Flag = setting(
        True,
        "whether an observation's `action_mask` [is obeyed](your-env.md#spaces)",
        "environment",
        shape=True,
    )
    track: Targets | None = setting(
        None,
        "[set points](real-plant.md#set-points) to hold with no offset",
        "environment",
        shape=True,
    )
    limits: Limits | None = setting(
        None, "[bounds](real-plant.md#limits) that observed entries must keep", "environment"
    )
    valid: Limits | None = setting(
        None,
        "outside these bounds, a reading is [dead](real-plant.md#dead-readings)",
        "environment",
    )
    max_action_change: Moves | None = setting(
        None,
        "the largest [move](real-plant.md#moves) per step, in the action's units",
        "environment",
    )
    exogenous: Entries | None = setting(
        None, "entries that [no action influences](real-plant.md#outside-influences)", "environment"
    )
    baseline: Function | None = setting(
        None,
        "[the controller in service](real-plant.md#the-baseline): `action = baseline(obs)`",
        "environment",
    )


@dataclass(frozen=True)
class DynamicsSettings:
    """The `dynamics_model` dict: the ensemble and its fit."""

    ensemble_size: Annotated[int, Field(ge=1, le=256), NUMERIC] = setting(
        4, "members; with 1 there is no disagreement to use", shape=True
    )
    custom_model: CustomModel = setting(None, "[a member of your own](own-parts.md#networks)")
    fcnet_hiddens: Widths = automatic("layer widths", shape=True)
    fcnet_activation: Activation = setting("silu", "between the layers", shape=True)
    lr: Positive = automatic("AdamW's peak rate, which decays within each fit")
    batch_size: Annotated[int, Field(ge=1, le=65_536), NUMERIC] = setting(
        224, "per member and step"
    )
    train_steps: Count = setting(160, "gradient steps per fit")
    train_epochs: Count = setting(500, "fewer steps are taken if they would pass this many epochs")
    valid_split_ratio: Annotated[float, Field(ge=0, le=0.5), NUMERIC] = setting(
        0.1, "share of real steps that is never trained on"
    )
    weight_decay: NotNegative = setting(0.3, "AdamW's")


@dataclass(frozen=True)
class NetworkSettings:
    """The `model` dict: the shape of the policy and the critic."""

    custom_model: CustomModel = setting(None, "[a network of your own](own-parts.md#networks)")
    fcnet_hiddens: Widths = setting((112, 112), "layer widths", shape=True)
    fcnet_activation: Activation = setting("relu", "between the layers", shape=True)
    use_lstm: Flag = setting(
        False, "an [LSTM over the history window](your-env.md#hidden-state-and-delays)", shape=True
    )
    lstm_cell_size: Annotated[int, Field(ge=1, le=4_096), NUMERIC] = setting(
        32, "its width", shape=True
    )
    max_seq_len: Annotated[int, Field(ge=2, le=256), NUMERIC] = setting(
        4, "the window's length, unless `history_length` is larger", shape=True
    )
    lstm_use_prev_action: Flag = setting(False, "whether it sees the actions", shape=True)
    lstm_use_prev_reward: Flag = setting(
        False, "and the rewards; `lstm_use_prev_action_reward` sets both", shape=True
    )


@dataclass(frozen=True)
class MetaSettings:
    """How rollouts are imagined and the policy learns from them."""

    num_maml_steps: Count = setting(34, "meta-steps after each fit")
    inner_adaptation_steps: Annotated[int, Field(ge=0, le=32), NUMERIC] = setting(
        1, "gradient steps per task; 0 is plain PPO in the ensemble"
    )
    inner_parameters: Literal["context", "all"] = setting(
        "context", "what they move: the first layer's bias, or every weight as in the paper"
    )
    inner_lr: NotNegative = setting(0.5, "their size; a step longer than 1 is shortened")
    rollout_length: Annotated[int, Field(ge=1, le=10_000), NUMERIC] = automatic(
        "imagined steps from each start, at most"
    )
    rollouts_per_task: Count = automatic("rollouts per meta-step, rounded up to a multiple of 4")
    reset_start_share: Share = setting(0.05, "share of them that start where a real episode did")
    maml_optimizer_steps: Count = setting(4, "PPO steps per meta-step, each on a quarter of it")
    lr: Positive = setting(
        3e-3,
        "Adam's rate for the meta-policy, which falls to 0 over the second half of each iteration",
    )
    average_over: CountOrZero = setting(
        100,
        "meta-steps over which the policy that you get is [a running "
        "mean](algorithm.md#the-policy-that-you-get)",
    )
    critic_lr: Positive = setting(6e-3, "the critic's constant rate")
    gamma: Share = automatic("the discount")
    lambda_: Share = setting(0.92, "of the advantage estimate")
    use_gae: Flag = setting(True, "`False` means `lambda_=1`")
    clip_param: Positive = setting(0.3, "PPO's clipping")
    entropy_coeff: NotNegative = setting(
        0.1, "bonus per action entry, beside advantages of standard deviation 1"
    )
    optimism: NotNegative = automatic(
        "weight of the [bonus](algorithm.md#disagreement) for steps on which the members disagree"
    )
    max_log_std: Annotated[float, Field(ge=-10, le=2), NUMERIC] = automatic(
        "ceiling of the policy's noise, on a scale where the action's bounds are -1 and 1"
    )
    grad_clip: Positive | None = setting(1.0, "largest norm of the meta-gradient")
    lr_schedule: RateSchedule | None = setting(
        None, "in place of `lr`, by stored steps: linear between the points, level outside them"
    )
    gamma_schedule: ShareSchedule | None = setting(None, "the same for `gamma`")
    entropy_coeff_schedule: WeightSchedule | None = setting(None, "and for `entropy_coeff`")

    def at(self, steps: int) -> "MetaSettings":
        """Returns the values that hold once there are `steps` stored steps."""
        current: dict[str, Any] = {} if self.use_gae else {"lambda_": 1.0}
        for name in SCHEDULED:
            if schedule := getattr(self, f"{name}_schedule"):
                current[name] = float(np.interp(steps, *np.array(schedule).T))
        return replace(self, **current)


@dataclass(frozen=True)
class ClusterSettings:
    """What only `MBMPO` uses, since it concerns Ray."""

    num_env_runners: CountOrZero = setting(0, "remote runners", "env_runners")
    num_cpus_per_env_runner: NotNegative = setting(
        1,
        "reserved for each, like `num_gpus_per_env_runner` and `custom_resources_per_env_runner`",
        "env_runners",
    )
    evaluation_num_env_runners: CountOrZero = setting(
        0, "runners of its own; by default it shares the training envs", "evaluation"
    )
    num_learners: CountOrZero = setting(
        0, "[remote learners](clusters.md#learners), of one CPU each", "learners"
    )
    shrink_to_cluster: Flag = setting(
        True, "whether a request that is too large is reduced", "resources"
    )
    restart_failed_env_runners: Flag = setting(
        True, "whether Ray restarts a lost runner", "fault_tolerance"
    )
    env_runner_health_probe_timeout_s: Annotated[float, Field(ge=0), NUMERIC] | None = setting(
        10.0, "how long a silent runner is waited for before it counts as lost", "fault_tolerance"
    )


@dataclass(frozen=True)
class Settings:
    """All settings. The user gives a group that has a `key` as a dict, and the others flat."""

    effort: Annotated[float, Field(gt=0, le=1_000), NUMERIC] = setting(
        1.0, "multiplies the [computing per real step](algorithm.md#effort)"
    )
    train_batch_size: Count = setting(200, "real steps per iteration, rounded up to whole episodes")
    learn_every: CountOrZero = automatic(
        "real steps between [updates inside an episode](algorithm.md#learning-inside-an-episode), "
        "or 0 for a plant that cannot wait"
    )
    max_real_steps: CountOrZero | None = setting(
        None, "a [hard cap](clusters.md#the-cap-on-real-steps), evaluation included"
    )
    initial_data: Annotated[Any, described("a path, a DataFrame, a dict, a list or None")] = (
        setting(None, "[logs](logged-data.md) to start from, or to add to a restored run")
    )
    journal: Annotated[Location | Literal[False], described("a path or False")] | None = setting(
        None,
        "a folder that keeps [each real step as it is taken](clusters.md#no-real-step-is-lost); by "
        "default one in the trial's folder or in the last checkpoint. `False` keeps none.",
    )
    policy_loss: Function | None = setting(
        None, "in place of PPO's clipped [loss](own-parts.md#losses) in the outer step"
    )
    model_loss: Function | None = setting(
        None, "in place of [the loss](own-parts.md#losses) that the members are fitted to"
    )
    action_change_cost: NotNegative = setting(
        0.0, "reward given up per unit of [move](real-plant.md#moves)"
    )
    excitation: Annotated[float, Field(ge=0, le=0.5), NUMERIC] | None = setting(
        None,
        "the size of [test moves](real-plant.md#test-moves) in place of broad noise, as a share of "
        "each action's range; with a `baseline` it is 0.02 by default",
    )
    history_length: Annotated[int, Field(ge=1, le=256), NUMERIC] = automatic(
        "[observations](your-env.md#hidden-state-and-delays) that the ensemble and the policy see",
        shape=True,
    )
    num_tasks: Annotated[int, Field(ge=1, le=100_000), NUMERIC] | None = setting(
        None, "tasks per meta-step; by default one per member, or per unit up to 8"
    )
    evaluation_interval: CountOrZero | None = setting(
        None, "iterations between evaluations; `evaluate()` runs one by hand", "evaluation"
    )
    evaluation_duration: Count = setting(10, "episodes", "evaluation")
    evaluation_config: Options | None = setting(
        None, f"may set {', '.join(f'`{key}`' for key in EVALUATION_KEYS)}", "evaluation"
    )
    sample_timeout_s: Positive | None = setting(
        DEFAULT_TIMEOUT_S, "the longest that one `reset()` or `step()` may take", "env_runners"
    )
    num_cpus_for_main_process: NotNegative = setting(
        1,
        "what Tune reserves, and the number of [torch's threads](clusters.md#cores)",
        "resources",
    )
    num_gpus: NotNegative = setting(
        0,
        "1 puts fit, imagination and update on the GPU. **The CUDA path is untested.**",
        "resources",
    )
    restart_failed_sub_environments: Flag = setting(
        False, "whether an env that raises is replaced", "fault_tolerance"
    )
    num_consecutive_env_runner_failures_tolerance: Count = setting(
        5, "failures in a row that stop training", "fault_tolerance"
    )
    metrics_num_episodes_for_smoothing: Count = setting(
        5, "episodes that the training return averages", "reporting"
    )
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), NUMERIC] | None = setting(
        None,
        "makes a run repeatable; without it one is drawn, and kept in the checkpoint",
        "debugging",
    )

    environment: EnvSettings = field(default_factory=EnvSettings)
    meta: MetaSettings = field(default_factory=MetaSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    dynamics: DynamicsSettings = field(
        default_factory=DynamicsSettings, metadata={"key": "dynamics_model"}
    )
    network: NetworkSettings = field(default_factory=NetworkSettings, metadata={"key": "model"})

    @property
    def task_count(self) -> int:
        """The number of tasks: one per member or per unit, unless `num_tasks` says otherwise."""
        units = min(len(self.environment.units or ()), MOST_UNIT_TASKS)
        return self.num_tasks or max(self.dynamics.ensemble_size, units)

    @property
    def is_fleet(self) -> bool:
        """Whether each step belongs to a unit."""
        return self.environment.units is not None

    def unit(self, name: object) -> str:
        """Checks the `unit` that a step is said to belong to. Outside a fleet, that is ""."""
        if name is None and self.is_fleet:
            raise InputError(
                "In a fleet each step belongs to a unit. Name it, as unit=... or --unit."
            )
        if name is not None and not self.is_fleet:
            raise InputError(
                f"unit={name!r} needs a fleet. Start the run with units={{{name!r}: {{}}}}."
            )
        if name is not None and not (isinstance(name, str | Integral) and str(name).strip()):
            raise InputError(f"A unit's name must be text, but is {name!r}.")
        return "" if name is None else str(name)

    @property
    def is_guarded(self) -> bool:
        """Whether the plant has limits to keep, or a controller in service."""
        return bool(self.environment.limits) or self.environment.baseline is not None

    @property
    def asks_for_history(self) -> bool:
        """Whether the user has given the policy a memory, as opposed to a run that finds it needs one."""
        return self.network.use_lstm or (self.history_length or 1) > 1

    @property
    def minds_moves(self) -> bool:
        """Whether the policy must know its last action."""
        return self.environment.max_action_change is not None or self.action_change_cost > 0

    def largest_moves(self, count: int) -> tuple[float | None, ...]:
        """Returns `max_action_change` for each of `count` entries."""
        given = self.environment.max_action_change
        return given if isinstance(given, tuple) else (given,) * count

    @property
    def evaluates_elsewhere(self) -> bool:
        """Whether evaluation needs an env of its own. Another horizon alone needs none."""
        given = self.evaluation_config or {}
        return "env" in given or "env_config" in given or given.get("horizon", 1) is None

    @property
    def evaluation_env(self) -> EnvSettings:
        """The env that evaluation runs in."""
        given, training = self.evaluation_config or {}, self.environment
        return replace(
            training,
            env=given.get("env", training.env),
            env_config=training.env_config | given.get("env_config", {}),
            horizon=given.get("horizon", training.horizon),
        )
