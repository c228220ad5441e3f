# Reacher-v5 for 10,000 real steps, with a learned reward. Needs the mujoco extra.
reacher-mbmpo:
  run: MBMPO
  env: Reacher-v5
  stop:
    num_env_steps_sampled_lifetime: 10000
  config:
    evaluation_interval: 4
    evaluation_duration: 10
    train_batch_size: 500
    dynamics_model:
      skip_connection: false
      residual: false
      waves: false
      fcnet_hiddens: [128, 128, 128]
      fcnet_activation: silu
      separate_rewards: false
      probabilistic: false
      weight_decay: 0.1
      batch_size: 128
      ensemble_size: 3
      lr: 0.02
      train_steps: 300
    rollout_length: 20
    rollouts_per_task: 64
    reset_start_share: 0.3  # The reach, which costs most, is over in an episode's first steps.
    gamma: 0.97
    lambda_: 0.9
    entropy_coeff: 0.02
    min_log_std: -3.0  # Holding still on the target takes small actions.
    # The settings above were tuned beside these.
    inner_lr: 0.02
    adaptation_share: 1
    max_uncertainty: null
    noise_colour: 0
    optimism: 0
    early_start_share: 0
    max_log_std: 0
    model: {fcnet_hiddens: [64, 64], layer_norm: false}
    lr: 0.003
    num_maml_steps: 30
    inner_rollouts_per_task: 4
    start_recency: 1
    precondition_critic: false
