# A CartPole experiment with the names and the worker counts of 2023.
old-cartpole:
  run: MBMPO
  env: ray.rllib.examples.env.mbmpo_env.CartPoleWrapper
  stop:
    sampler_results/episode_reward_mean: 190
    training_iteration: 20
  config:
    framework: torch
    num_workers: 10
    num_envs_per_worker: 20
    num_gpus: 1
    horizon: 200
    clip_actions: False
    model: {fcnet_hiddens: [32, 32], free_log_std: True}
    num_maml_steps: 15
    maml_optimizer_steps: 8
    inner_adaptation_steps: 1
    inner_lr: 1e-3
    lr: 1e-3
    gamma: 0.99
    lambda: 1.0
    clip_param: 0.5
    kl_coeff: 1e-10
    kl_target: 0.003
