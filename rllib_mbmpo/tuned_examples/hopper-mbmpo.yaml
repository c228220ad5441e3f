# Hopper-v5 for 100,000 real steps. Needs the mujoco extra.
hopper-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.HopperWrapper
  stop:
    num_env_steps_sampled_lifetime: 100000
  config:
    evaluation_interval: 10
    evaluation_duration: 3
    train_batch_size: 1000
    dynamics_model:
      skip_connection: false
      residual: false
      waves: false
      fcnet_hiddens: [128, 128, 128]
      fcnet_activation: silu
      separate_rewards: false
      weight_decay: 0.1
      ensemble_size: 3
      lr: 0.02
      batch_size: 256
      train_steps: 300
    num_maml_steps: 50
    rollout_length: 32
    rollouts_per_task: 48
    inner_rollouts_per_task: 8
    start_recency: 2
    reset_start_share: 0.05
    gamma: 0.995  # A fall must cost more than the lunge before it earns.
    lambda_: 0.95
    lr: 0.002
    entropy_coeff: 0.04
    min_log_std: -1.0  # A gait that was learned under noise keeps a margin from falling.
    # The settings above were tuned beside these.
    inner_lr: 0.02
    adaptation_share: 1
    max_uncertainty: null
    noise_colour: 0
    optimism: 0
    max_log_std: 0
    model: {fcnet_hiddens: [64, 64], layer_norm: false}
    precondition_critic: false
