# Walker2d-v5 for 100,000 real steps. Needs the mujoco extra.
walker2d-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.Walker2dWrapper
  stop:
    num_env_steps_sampled_lifetime: 100000
  config:
    evaluation_interval: 10
    evaluation_duration: 3
