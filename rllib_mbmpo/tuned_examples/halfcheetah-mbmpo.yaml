# HalfCheetah-v5 for 50,000 real steps. Needs the mujoco extra.
halfcheetah-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.HalfCheetahWrapper
  stop:
    num_env_steps_sampled_lifetime: 50000
  config:
    horizon: 250  # A cheetah on its back stays there until the next reset.
    evaluation_interval: 10
    evaluation_duration: 3
    evaluation_config: {horizon: 1000}
