# The method as RLlib had it in 2023, as nearly as the settings allow: it imagines whole episodes from
# a reset, the inner step moves every weight, and each round follows a whole real episode.
pendulum-2023-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.PendulumWrapper
  stop:
    evaluation/env_runners/episode_return_mean: -200
    training_iteration: 30
  config:
    evaluation_interval: 1
    evaluation_duration: 10
    evaluation_config: {seed: 1000}  # The same ten starts each time.
    train_batch_size: 200
    dynamics_model: {ensemble_size: 5}
    rollout_length: 200
    reset_start_share: 1.0
    rollouts_per_task: 20
    inner_parameters: all
    inner_lr: 0.01
    gamma: 0.99
    num_maml_steps: 15
    maml_optimizer_steps: 8
    optimism: 0
    average_over: 0
    history_length: 1
