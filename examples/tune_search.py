"""Searches two settings with Tune, and lets a scheduler stop the weaker trials early."""

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from rllib_mbmpo import MBMPOConfig

config = (
    MBMPOConfig()
    .environment("CartPole-v1")
    .training(lr=tune.loguniform(1e-3, 5e-3), inner_adaptation_steps=tune.grid_search([0, 1]))
    .evaluation(evaluation_interval=1, evaluation_duration=3)
)
results = tune.Tuner(
    "MBMPO",
    param_space=config,
    tune_config=tune.TuneConfig(
        metric="evaluation/env_runners/episode_return_mean",
        mode="max",
        scheduler=ASHAScheduler(max_t=3, grace_period=1, reduction_factor=2),
        num_samples=1,  # Draws of lr for each point of the grid.
    ),
    run_config=tune.RunConfig(verbose=0),
).fit()
best = results.get_best_result()
print(f"Best: lr={best.config['lr']:.2g}, inner steps {best.config['inner_adaptation_steps']}")
print("Checkpoint:", best.checkpoint.path)
