# Reacher-v5 for 10,000 real steps, with a learned reward. Needs the mujoco extra.
reacher-mbmpo:
  run: MBMPO
  env: Reacher-v5
  stop:
    num_env_steps_sampled_lifetime: 10000
  config:
    evaluation_interval: 4
    evaluation_duration: 10
