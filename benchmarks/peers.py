"""The methods that MB-MPO is compared with. Each is a stream of (real steps, policy) checkpoints."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FlattenObservation

from benchmarks.tasks import TASKS, Act

Progress = Iterator[tuple[int, Callable[[], Act]]]

# From RL Baselines3 Zoo's hyperparams/sac.yml and ppo.yml. What is not listed is the default.
SAC_SETTINGS: dict[str, dict[str, Any]] = {
    "pendulum": {"learning_rate": 1e-3},
    "halfcheetah": {"learning_starts": 10_000},
    "hopper": {"learning_starts": 10_000},
    "walker2d": {"learning_starts": 10_000},
}
PPO_SETTINGS: dict[str, dict[str, Any]] = {
    "pendulum": {
        "n_envs": 4,
        "n_steps": 1024,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
    "cartpole": {
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "gae_lambda": 0.8,
        "gamma": 0.98,
        "n_epochs": 20,
        "learning_rate": 1e-3,
        "decays_over": 100_000,
    },
    "mountaincar": {
        "n_envs": 16,
        "n_steps": 16,
        "gae_lambda": 0.98,
        "n_epochs": 4,
        "normalize": True,
    },
}


def _learning(model: Any, task: str, scale: Callable[[Any], Any] = lambda obs: obs) -> Progress:
    def act(obs: Any, _: float) -> Any:
        return model.predict(scale(obs), deterministic=True)[0]

    while True:
        yield model.num_timesteps, lambda: act
        model.learn(TASKS[task].peer_interval, reset_num_timesteps=False)


def sb3_sac(task: str, seed: int, cores: int) -> Progress:
    """Stable-Baselines3's SAC."""
    from stable_baselines3 import SAC

    settings = SAC_SETTINGS.get(task, {})
    return _learning(
        SAC("MlpPolicy", TASKS[task].make(), seed=seed, device="cpu", **settings), task
    )


def _sbx(name: str, task: str, seed: int, **settings: Any) -> Progress:
    """A throwaway model runs first, so that most of JAX's start-up is not timed."""
    import sbx

    def build(**more: Any) -> Any:
        env = FlattenObservation(TASKS[task].make())
        return getattr(sbx, name)("MlpPolicy", env, **settings | more)

    space = TASKS[task].make().observation_space
    build(learning_starts=100).learn(110)
    return _learning(build(seed=seed), task, partial(gym.spaces.flatten, space))


def sbx_sac(task: str, seed: int, cores: int) -> Progress:
    """SBX's SAC."""
    return _sbx("SAC", task, seed, **SAC_SETTINGS.get(task, {}))


def sbx_crossq(task: str, seed: int, cores: int) -> Progress:
    """SBX's CrossQ, with its defaults."""
    return _sbx("CrossQ", task, seed)


def sb3_ppo(task: str, seed: int, cores: int) -> Progress:
    """Stable-Baselines3's PPO."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    settings = dict(PPO_SETTINGS[task])
    envs: Any = make_vec_env(TASKS[task].make, settings.pop("n_envs"), seed=seed)
    if normalised := settings.pop("normalize", False):
        envs = VecNormalize(envs)
    models: list[Any] = []
    if span := settings.pop("decays_over", None):

        def decaying(start: float) -> Callable[[float], float]:
            return lambda _: start * (1 - (models[0].num_timesteps if models else 0) / span)

        settings |= {
            "learning_rate": decaying(settings["learning_rate"]),
            "clip_range": decaying(0.2),
        }
    models.append(PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings))
    return _learning(models[0], task, envs.normalize_obs if normalised else lambda obs: obs)


def rllib_sac(task: str, seed: int, cores: int) -> Progress:
    """RLlib's SAC with the settings of its own tuned Pendulum example."""
    import torch
    from ray.rllib.algorithms.sac import SACConfig

    config = SACConfig().environment("Pendulum-v1").debugging(seed=seed)
    config.training(
        initial_alpha=1.001,
        actor_lr=2e-4,
        critic_lr=8e-4,
        alpha_lr=9e-4,
        lr=None,
        target_entropy="auto",
        n_step=(2, 5),
        tau=0.005,
        train_batch_size_per_learner=256,
        target_network_update_freq=1,
        replay_buffer_config={
            "type": "PrioritizedEpisodeReplayBuffer",
            "capacity": 100_000,
            "alpha": 1.0,
            "beta": 0.0,
        },
        num_steps_sampled_before_learning_starts=256,
    )
    initialiser = torch.nn.init.xavier_uniform_
    config.rl_module(
        model_config={
            "fcnet_hiddens": [256, 256],
            "fcnet_activation": "relu",
            "fcnet_kernel_initializer": initialiser,
            "head_fcnet_hiddens": [],
            "head_fcnet_kernel_initializer": "orthogonal_",
            "head_fcnet_kernel_initializer_kwargs": {"gain": 0.01},
        }
    )
    interval = TASKS[task].peer_interval
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=interval)
    algo = config.build_algo()
    module, space = algo.get_module(), gym.make("Pendulum-v1").action_space

    @torch.no_grad()
    def act(obs: np.ndarray, _: float) -> Any:
        outputs = module.forward_inference({"obs": torch.from_numpy(obs[None])})
        return np.tanh(outputs["action_dist_inputs"][0, :1].numpy()) * space.high

    steps = 0
    while True:
        yield steps, lambda: act
        steps = int(algo.train()["num_env_steps_sampled_lifetime"])


PEERS = {
    "sb3-sac": sb3_sac,
    "sbx-sac": sbx_sac,
    "sbx-crossq": sbx_crossq,
    "sb3-ppo": sb3_ppo,
    "rllib-sac": rllib_sac,
}
