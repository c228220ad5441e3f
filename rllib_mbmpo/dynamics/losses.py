"""What the members minimise: a Huber loss on quantities and the reward, and cross-entropy on logits.

Their expected errors are fitted by a Laplace likelihood that does not move the means. Otherwise a
member could excuse itself from the hard steps, such as contacts, by calling them noise.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.dynamics.ensemble import ERROR_OFFSET, Ensemble

HUBER_WIDTH = 0.1
# Of the loss on the predicted errors. It is small, to leave the network's capacity to the means.
ERROR_LOSS_WEIGHT = 0.1
LEAST_ERROR = 0.01
MOST_SURPRISE = 3.0  # A rare jump would otherwise shake the layers that the means share.


def losses(ensemble: Ensemble, outputs: Tensor, targets: Tensor, with_ends: bool) -> Tensor:
    """Returns each example's loss, [...], without the term of the expected errors.

    Args:
        ensemble: Gives the layout.
        outputs: Raw, [..., D].
        targets: From `Ensemble.targets`, with the same leading axes.
        with_ends: Whether termination is learned.
    """
    n = ensemble.num_quantities + 1
    terms = [
        F.smooth_l1_loss(outputs[..., :n], targets[..., :n], beta=HUBER_WIDTH, reduction="none"),
        -ensemble.class_log_probs(outputs) * targets[..., n:-1],
    ]
    if with_ends:
        logits, ended = outputs[..., -1:], targets[..., -1:]
        terms.append(F.binary_cross_entropy_with_logits(logits, ended, reduction="none"))
    return torch.cat(terms, dim=-1).sum(-1)


def slopes(ensemble: Ensemble, outputs: Tensor, targets: Tensor, with_ends: bool) -> Tensor:
    """Returns the gradient of all terms with respect to the `outputs`, [..., D]. See `losses`."""
    n, k = ensemble.num_quantities + 1, ensemble.num_noisy
    values, _, errors, logits = outputs.split_with_sizes(
        [n, outputs.shape[-1] - n - k - 1, k, 1], -1
    )
    misses = values - targets[..., :n]
    parts = [(misses / HUBER_WIDTH).clamp_(-1, 1)]
    if ensemble.num_categories:
        parts.append(ensemble.class_log_probs(outputs).exp() - targets[..., n:-1])
    if k:  # Of miss / size + log(size).
        errors = errors - ERROR_OFFSET
        size = F.softplus(errors).add_(LEAST_ERROR)
        surprise = misses[..., :k].abs().div_(size).clamp_(max=MOST_SURPRISE)
        parts.append(surprise.sub_(1).mul_(errors.sigmoid_()).div_(size).mul_(-ERROR_LOSS_WEIGHT))
    parts.append(logits.sigmoid() - targets[..., -1:] if with_ends else torch.zeros_like(logits))
    return torch.cat(parts, dim=-1)
