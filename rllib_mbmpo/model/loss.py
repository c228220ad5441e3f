"""The loss that the ensemble's members are fitted to. The setting `model_loss` replaces it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

HUBER_WIDTH = 0.1
SCALE_WEIGHT = 0.1  # Small, to leave the network's capacity to the means.
LEAST_SCALE = 0.01
MOST_SURPRISE = 3.0  # In scales. A rare jump would otherwise shake the layers that the means share.


class Prediction(NamedTuple):
    """What K members predict of N real steps each. A field that does not apply has the width 0.

    Attributes:
        mean: The standardised change of each of Q quantities, and then the reward, [K, N, Q + 1].
        scale: The expected absolute error of each quantity's mean, [K, N, Q].
        class_log_probs: The log-probabilities of all categories' classes, side by side, [K, N, C].
        termination_logit: [K, N, 1], once a real episode has terminated.
    """

    mean: Tensor
    scale: Tensor
    class_log_probs: Tensor
    termination_logit: Tensor


class Target(NamedTuple):
    """What really followed those steps.

    Attributes:
        value: Laid out like `Prediction.mean`.
        classes: One-hot, laid out like `Prediction.class_log_probs`.
        terminated: 1 or 0, laid out like `Prediction.termination_logit`.
    """

    value: Tensor
    classes: Tensor
    terminated: Tensor


ModelLoss = Callable[[Prediction, Target], Tensor]


def model_loss(prediction: Prediction, target: Target) -> Tensor:
    """Returns each step's loss, [K, N]: Huber's on the means, and cross-entropy on the logits.

    The scales are fitted by a Laplace likelihood, |residual| / scale + log(scale), which does not
    move the means. Otherwise a member could excuse itself from hard steps by calling them noise.
    """
    scale = prediction.scale + LEAST_SCALE
    with torch.no_grad():
        residual = (prediction.mean - target.value)[..., : scale.shape[-1]]
        residual = residual.abs().minimum(MOST_SURPRISE * scale)
    huber = F.smooth_l1_loss(prediction.mean, target.value, beta=HUBER_WIDTH, reduction="none")
    terms = [huber, SCALE_WEIGHT * (residual / scale + scale.log())]
    if target.classes.shape[-1]:
        terms.append(-prediction.class_log_probs * target.classes)
    if target.terminated.shape[-1]:
        logit, terminated = prediction.termination_logit, target.terminated
        terms.append(F.binary_cross_entropy_with_logits(logit, terminated, reduction="none"))
    return torch.cat(terms, dim=-1).sum(-1)
