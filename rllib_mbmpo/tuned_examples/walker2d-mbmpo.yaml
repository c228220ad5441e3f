# Walker2d-v5 for 100,000 real steps. Needs the mujoco extra.
walker2d-mbmpo:
  run: MBMPO
  env: rllib_mbmpo.env.mbmpo_env.Walker2dWrapper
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
      fcnet_activation: silu
      separate_rewards: false
      ensemble_size: 3
      fcnet_hiddens: [128, 128, 128, 128]
      lr: 0.01
      weight_decay: 0.03
      batch_size: 256
      train_steps: 250
    num_maml_steps: 50
    rollout_length: 24
    rollouts_per_task: 80
    inner_rollouts_per_task: 8
    start_recency: 2
    reset_start_share: 0.05
    lambda_: 0.9
    precondition_critic: true
    min_log_std: -1.3
    # With a long view from the start, the walker learns to stand still. With a short one, it lunges
    # and falls, and a growing view then turns the lunge into a gait.
    gamma_schedule: [[15000, 0.98], [40000, 0.99], [70000, 0.995]]
    entropy_coeff_schedule: [[15000, 0.04], [55000, 0.015]]
    lr_schedule: [[55000, 0.002], [80000, 0.0006], [100000, 0.0003]]
    # The settings above were tuned beside these.
    inner_lr: 0.02
    adaptation_share: 1
    max_uncertainty: null
    noise_colour: 0
    optimism: 0
    max_log_std: 0
    model: {fcnet_hiddens: [64, 64], layer_norm: false}
