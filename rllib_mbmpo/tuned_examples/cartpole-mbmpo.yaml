# Balances the pole. Stops once the deterministic policy scores 475 on the real env.
cartpole-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.CartPoleWrapper
  stop:
    evaluation/env_runners/episode_return_mean: 475
    training_iteration: 30
  config:
    evaluation_interval: 2
    evaluation_duration: 10
    evaluation_config: {seed: 1000}  # The same ten starts each time.
