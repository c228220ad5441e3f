"""Adds a squared error to the members' loss, so that a large residual counts for more."""

from rllib_mbmpo import Trainer, model_loss


def with_squared_error(prediction, target):
    """Returns one loss for each real step, [members, steps]."""
    squared_error = (prediction.mean - target.value).square().sum(-1)
    return model_loss(prediction, target) + 0.5 * squared_error


if __name__ == "__main__":
    with Trainer("Pendulum-v1", model_loss=with_squared_error, seed=0) as trainer:
        for _ in range(2):
            result = trainer.train()
            print("Error of the models:", result["dynamics"]["validation_error"])
        print("Return:", trainer.evaluate()["env_runners"]["episode_return_mean"])
