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
    train_batch_size: 500
    dynamics_model:
      skip_connection: false
      residual: false
      waves: false
      fcnet_activation: silu
      separate_rewards: false
      ensemble_size: 3
      fcnet_hiddens: [128, 128, 128, 128]
      lr: 0.01
      weight_decay: 0.03
      batch_size: 256
      train_steps: 250
    num_maml_steps: 50
    rollout_length: 12
    rollouts_per_task: 128
    inner_rollouts_per_task: 16
    start_recency: 3
    reset_start_share: 0.05
    lambda_: 0.9
    precondition_critic: true
    # Much noise and a short view find a gait. Then less noise makes it fast, and a long view safe.
    entropy_coeff_schedule: [[15000, 0.13], [33000, 0.06], [36000, 0.01]]
    gamma_schedule: [[33000, 0.98], [36000, 0.995]]
    lr_schedule: [[33000, 0.003], [36000, 0.0015]]
    # The settings above were tuned beside these.
    inner_lr: 0.02
    adaptation_share: 1
    max_uncertainty: null
    noise_colour: 0
    optimism: 0
    early_start_share: 0
    max_log_std: 0
    model: {fcnet_hiddens: [64, 64], layer_norm: false}
    min_log_std: -2
