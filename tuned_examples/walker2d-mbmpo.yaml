# Walker2d-v5 for 100,000 real steps. Needs the mujoco extra.
walker2d-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.Walker2dWrapper
  stop:
    num_env_steps_sampled_lifetime: 100000
  config:
    evaluation_interval: 10
    evaluation_duration: 3
    train_batch_size: 2000
    dynamics_model:
      ensemble_size: 3
      fcnet_hiddens: [128, 128, 128, 128]
      probabilistic: true
      precondition: true
      lr: 0.01
      weight_decay: 0.03
      batch_size: 256
      train_steps: 400
    num_maml_steps: 60
    rollout_length: 64
    rollouts_per_task: 32
    inner_rollouts_per_task: 8
    start_recency: 1.5
    reset_start_share: 0.05
    gamma: 0.998  # With a shorter view, the walker settles for a lunge and a fall.
    lambda_: 0.97
    lr: 0.002
    entropy_coeff: 0.02
    min_log_std: -1.2
