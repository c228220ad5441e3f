# Swings the pendulum up. Stops once the deterministic policy scores -200 on the real env.
pendulum-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.PendulumWrapper
  stop:
    evaluation/env_runners/episode_return_mean: -200
    training_iteration: 30
  config:
    evaluation_interval: 2
    evaluation_duration: 10
    evaluation_config: {seed: 1000}  # The same ten starts each time.
