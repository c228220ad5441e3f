"""Trains with a penalty on the policy's change, in place of PPO's clipping."""

from rllib_mbmpo import Trainer


def penalised(steps):
    """Returns one loss for each imagined step, [tasks, steps]."""
    divergence = steps.ratio - 1 - steps.ratio.clamp(min=1e-6).log()  # An estimate of the KL.
    return -steps.ratio * steps.advantages + 0.5 * divergence


if __name__ == "__main__":
    with Trainer("Pendulum-v1", policy_loss=penalised, seed=0) as trainer:
        for _ in range(2):
            result = trainer.train()
            print("Loss:", result["learners"]["default_policy"]["policy_loss"])
        print("Return:", trainer.evaluate()["env_runners"]["episode_return_mean"])
