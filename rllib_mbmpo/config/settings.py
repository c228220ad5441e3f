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
        None, "The env to learn. See [how to name one](your-env.md#naming-the-env).", "environment"
    )
    env_config: Options = setting({}, "Arguments for the env's constructor.", "environment")
    horizon: Count | None = setting(
        None, "The most steps of an episode. By default, the env's own time limit.", "environment"
    )
    reward_fn: Function | None = setting(
        None,
        "`reward = reward_fn(obs, action, next_obs)`. By default, the env's `reward` method is used, or"
        " else the reward is learned.",
        "environment",
    )
    termination_fn: Function | None = setting(
        None,
        "`terminated = termination_fn(next_obs)`. By default, the env's `done` method is used, "
        "or else termination is learned.",
        "environment",
    )
    dynamics_fn: Function | None = setting(
        None,
        "[Known physics](own-parts.md#known-physics), written in torch. The ensemble learns what it "
        "gets wrong.",
        "environment",
    )
    units: Units | None = setting(
        None,
        "The plants of [a fleet](fleets.md), each with what it adds to `env_config`.",
        "environment",
    )
    observation_space: Space = setting(
        None,
        "The observation space, if there is no env: in [your own loop](own-loop.md), or with a log.",
        "environment",
    )
    action_space: Space = setting(None, "The action space, if there is no env.", "environment")
    obs_names: Names | None = setting(
        None,
        "A [name](your-env.md#names) for each entry of the flattened observation.",
        "environment",
    )
    action_names: Names | None = setting(
        None, "A name for each entry of the flattened action.", "environment"
    )
    angles: Periods | None = automatic(
        "The period of each [angular entry](your-env.md#angles), such as `{'heading': 360}`. `{}` means"
        " that there is none.",
        "environment",
        shape=True,
    )
    mask_actions: Flag = setting(
        True,
        "Whether the policy obeys an [`action_mask`](your-env.md#spaces) in the observation.",
        "environment",
        shape=True,
    )
    track: Targets | None = setting(
        None,
        "The entries to hold at [set points](real-plant.md#set-points).",
        "environment",
        shape=True,
    )
    limits: Limits | None = setting(
        None, "The [limits](real-plant.md#limits) that observed entries must keep.", "environment"
    )
    valid: Limits | None = setting(
        None,
        "Each sensor's valid range. A reading outside it is [dead](real-plant.md#dead-readings).",
        "environment",
    )
    max_action_change: Moves | None = setting(
        None,
        "The largest [change of the action](real-plant.md#moves) per step, in the action's units.",
        "environment",
    )
    exogenous: Entries | None = setting(
        None,
        "Observed entries that [no action influences](real-plant.md#outside-influences), such as the "
        "weather.",
        "environment",
    )
    baseline: Function | None = setting(
        None,
        "[The controller now in service](real-plant.md#the-baseline): `action = baseline(obs)`.",
        "environment",
    )


@dataclass(frozen=True)
class DynamicsSettings:
    """The `dynamics_model` dict: the ensemble and its fit."""

    ensemble_size: Annotated[int, Field(ge=1, le=256), NUMERIC] = setting(
        4,
        "The number of dynamics models, or *members*. With 1 there is no disagreement between them to "
        "use.",
        shape=True,
    )
    custom_model: CustomModel = setting(
        None, "[Your own network](own-parts.md#networks) for each member."
    )
    fcnet_hiddens: Widths = automatic("The widths of a member's hidden layers.", shape=True)
    fcnet_activation: Activation = setting("silu", "A member's activation function.", shape=True)
    lr: Positive = automatic("The peak learning rate, which decays within each fit.")
    batch_size: Annotated[int, Field(ge=1, le=65_536), NUMERIC] = setting(
        224, "Real steps in each member's minibatch."
    )
    train_steps: Count = setting(160, "Gradient steps in each fit.")
    train_epochs: Count = setting(
        500, "The most epochs of a fit. On little data, this cuts `train_steps` short."
    )
    valid_split_ratio: Annotated[float, Field(ge=0, le=0.5), NUMERIC] = setting(
        0.1, "The share of real steps that is held out for validation, and never trained on."
    )


@dataclass(frozen=True)
class NetworkSettings:
    """The `model` dict: the shape of the policy and the critic."""

    custom_model: CustomModel = setting(
        None, "[Your own network](own-parts.md#networks) for the policy and the critic."
    )
    fcnet_hiddens: Widths = setting((112, 112), "The widths of the hidden layers.", shape=True)
    fcnet_activation: Activation = setting("relu", "The activation function.", shape=True)
    use_lstm: Flag = setting(
        False,
        "Whether an LSTM reads [the history of observations](your-env.md#hidden-state-and-delays).",
        shape=True,
    )
    lstm_cell_size: Annotated[int, Field(ge=1, le=4_096), NUMERIC] = setting(
        32, "The size of the LSTM's state.", shape=True
    )
    max_seq_len: Annotated[int, Field(ge=2, le=256), NUMERIC] = setting(
        4, "The steps that the LSTM reads, unless `history_length` is larger.", shape=True
    )
    lstm_use_prev_action: Flag = setting(
        False, "Whether the LSTM reads the past actions too.", shape=True
    )
    lstm_use_prev_reward: Flag = setting(
        False,
        "Whether the LSTM reads the past rewards too. `lstm_use_prev_action_reward` sets both.",
        shape=True,
    )


@dataclass(frozen=True)
class MetaSettings:
    """How rollouts are imagined and the policy learns from them."""

    num_maml_steps: Count = setting(
        34, "Meta-steps after each fit. Each imagines new rollouts, and updates the policy on them."
    )
    inner_adaptation_steps: Annotated[int, Field(ge=0, le=32), NUMERIC] = setting(
        1, "Inner gradient steps that adapt the policy to a task. 0 is plain PPO in the ensemble."
    )
    inner_parameters: Literal["context", "all"] = setting(
        "context",
        "What the inner step changes: the first layer's bias (`context`), or every weight, as in the "
        "paper.",
    )
    inner_lr: NotNegative = setting(
        0.5, "The inner step's learning rate. The step's norm is clipped at 1."
    )
    rollout_length: Annotated[int, Field(ge=1, le=10_000), NUMERIC] = automatic(
        "The most steps of an imagined rollout."
    )
    rollouts_per_task: Count = automatic(
        "Imagined rollouts for each task and meta-step, rounded up to a multiple of 4."
    )
    reset_start_share: Share = setting(
        0.05, "The share of imagined rollouts that start from a real episode's first state."
    )
    maml_optimizer_steps: Count = setting(
        4, "PPO steps in each meta-step. Each uses a quarter of the rollouts."
    )
    lr: Positive = setting(
        3e-3,
        "The meta-policy's learning rate. It falls to 0 over the second half of each iteration.",
    )
    average_over: CountOrZero = setting(
        100,
        "The deployed policy is [a running mean](algorithm.md#the-policy-that-you-get) of the weights "
        "over this many meta-steps.",
    )
    critic_lr: Positive = setting(6e-3, "The critic's learning rate.")
    gamma: Share = automatic("The discount factor.")
    lambda_: Share = setting(0.92, "The lambda of generalised advantage estimation (GAE).")
    use_gae: Flag = setting(True, "`False` is the same as `lambda_=1`.")
    clip_param: Positive = setting(0.3, "PPO clips the probability ratio to 1 ± this value.")
    entropy_coeff: NotNegative = setting(
        0.1,
        "The weight of the entropy bonus for each action entry. Advantages have a standard deviation of"
        " 1.",
    )
    optimism: NotNegative = automatic(
        "The weight of [the exploration bonus](algorithm.md#disagreement) for steps on which the "
        "members disagree."
    )
    max_log_std: Annotated[float, Field(ge=-10, le=2), NUMERIC] = automatic(
        "The largest log standard deviation of the policy's noise, with actions scaled to [-1, 1]."
    )
    grad_clip: Positive | None = setting(1.0, "The largest norm of the meta-gradient.")
    lr_schedule: RateSchedule | None = setting(
        None,
        "Replaces `lr` with a schedule over the stored real steps: linear between its points, and "
        "constant outside them.",
    )
    gamma_schedule: ShareSchedule | None = setting(
        None, "Replaces `gamma` with a schedule, like `lr_schedule`."
    )
    entropy_coeff_schedule: WeightSchedule | None = setting(
        None, "Replaces `entropy_coeff` with a schedule, like `lr_schedule`."
    )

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

    num_env_runners: CountOrZero = setting(
        0,
        "Ray actors that step copies of the env. With 0, the main process steps it.",
        "env_runners",
    )
    num_cpus_per_env_runner: NotNegative = setting(
        1,
        "CPUs reserved for each runner. `num_gpus_per_env_runner` and `custom_resources_per_env_runner`"
        " work too.",
        "env_runners",
    )
    evaluation_num_env_runners: CountOrZero = setting(
        0,
        "Runners for evaluation alone. With 0, evaluation shares the training envs.",
        "evaluation",
    )
    num_learners: CountOrZero = setting(
        0,
        "[Ray actors that share out the ensemble's fit](clusters.md#learners), with one CPU each.",
        "learners",
    )
    shrink_to_cluster: Flag = setting(
        True,
        "Whether to start fewer runners and learners if the cluster is too small for all of them.",
        "resources",
    )
    restart_failed_env_runners: Flag = setting(
        True, "Whether Ray restarts a lost runner.", "fault_tolerance"
    )
    env_runner_health_probe_timeout_s: Annotated[float, Field(ge=0), NUMERIC] | None = setting(
        10.0, "Seconds after which a runner that does not answer counts as lost.", "fault_tolerance"
    )


@dataclass(frozen=True)
class Settings:
    """All settings. The user gives a group that has a `key` as a dict, and the others flat."""

    effort: Annotated[float, Field(gt=0, le=1_000), NUMERIC] = setting(
        1.0, "Multiplies [the computing per real step](algorithm.md#effort)."
    )
    train_batch_size: Count = setting(
        200, "Real steps in each iteration, rounded up to whole episodes."
    )
    learn_every: CountOrZero = automatic(
        "Real steps between [updates inside an episode](algorithm.md#learning-inside-an-episode). Use 0"
        " for a plant that cannot pause."
    )
    max_real_steps: CountOrZero | None = setting(
        None, "A [hard cap](clusters.md#the-cap-on-real-steps) on real steps, evaluation included."
    )
    initial_data: Annotated[Any, described("a path, a DataFrame, a dict, a list or None")] = (
        setting(None, "[Logs](logged-data.md) to start from, or to add to a restored run.")
    )
    journal: Annotated[Location | Literal[False], described("a path or False")] | None = setting(
        None,
        "The folder in which [each real step is saved as it is "
        "taken](clusters.md#no-real-step-is-lost). By default, one in the trial's folder or in the last"
        " checkpoint. `False` keeps no journal.",
    )
    policy_loss: Function | None = setting(
        None, "[Your own loss](own-parts.md#losses) for the outer step, in place of PPO's."
    )
    model_loss: Function | None = setting(
        None, "[Your own loss](own-parts.md#losses) for the ensemble's fit."
    )
    action_change_cost: NotNegative = setting(
        0.0, "The reward given up for each unit by which [the action changes](real-plant.md#moves)."
    )
    excitation: Annotated[float, Field(ge=0, le=0.5), NUMERIC] | None = setting(
        None,
        "Explores with [test moves](real-plant.md#test-moves) of this share of each action's range, in "
        "place of the policy's noise. With a `baseline`, the default is 0.02.",
    )
    history_length: Annotated[int, Field(ge=1, le=256), NUMERIC] = automatic(
        "How many [recent observations](your-env.md#hidden-state-and-delays) the ensemble and the "
        "policy see.",
        shape=True,
    )
    num_tasks: Annotated[int, Field(ge=1, le=100_000), NUMERIC] | None = setting(
        None,
        "MAML tasks in each meta-step. By default, one for each member, or for each unit of a fleet up "
        "to 8.",
    )
    evaluation_interval: CountOrZero | None = setting(
        None, "Iterations between evaluations. With None, only `evaluate()` runs one.", "evaluation"
    )
    evaluation_duration: Count = setting(10, "Episodes in each evaluation.", "evaluation")
    evaluation_config: Options | None = setting(
        None,
        f"What differs in evaluation: any of {', '.join(f'`{key}`' for key in EVALUATION_KEYS)}.",
        "evaluation",
    )
    sample_timeout_s: Positive | None = setting(
        DEFAULT_TIMEOUT_S,
        "The most seconds that one `reset()` or `step()` may take.",
        "env_runners",
    )
    num_cpus_for_main_process: NotNegative = setting(
        1,
        "CPUs that Tune reserves for learning, and the number of [torch's threads](clusters.md#cores).",
        "resources",
    )
    num_gpus: NotNegative = setting(
        0,
        "With 1, the fit, the rollouts and the updates run on a GPU. **The CUDA path is untested.**",
        "resources",
    )
    torch_compile_learner: Flag | None = setting(
        None,
        "Whether the ensemble's fit [is compiled](clusters.md#compiling). With None, it is once the run"
        " is long enough to repay that. On a GPU, True also [replays CUDA graphs](clusters.md#gpus).",
        "framework",
    )
    restart_failed_sub_environments: Flag = setting(
        False,
        "Whether an env that raises an exception is replaced by a new one.",
        "fault_tolerance",
    )
    num_consecutive_env_runner_failures_tolerance: Count = setting(
        5, "Training stops after this many failures in a row.", "fault_tolerance"
    )
    metrics_num_episodes_for_smoothing: Count = setting(
        5, "The training return is the mean of this many recent episodes.", "reporting"
    )
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), NUMERIC] | None = setting(
        None,
        "Makes a run repeatable. Without a seed, one is drawn and kept in the checkpoint.",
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
