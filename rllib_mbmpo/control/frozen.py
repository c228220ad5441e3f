"""Notices a noisy sensor whose reading has stopped changing."""

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.model.ensemble import Ensemble

LEAST_REPEATS, OVER_LONGEST = 10, 3
SETTLED = 1e-3  # As a share of the std of a step's change.


class FrozenSensors(nn.Module):
    """Counts each reading's repeats. Too many are 10, plus three times the longest run in the data.

    A coarse sensor repeats itself whenever the plant is steady, so only one whose usual error exceeds
    twice its resolution is watched. A reading without noise may also come to rest, but does so by ever
    smaller changes. A memory row holds the last readings and their counts, which are -1 after such a
    change.
    """

    def __init__(self, ensemble: Ensemble, data: Transitions) -> None:
        super().__init__()
        allowed = np.full(data.obs.shape[1], np.inf)
        for entry in ensemble.window.readings:
            gaps = np.diff(np.unique(data.next_obs[:, entry]))
            if len(gaps) and ensemble.usual_errors[entry] > 2 * gaps.min():
                changes = np.flatnonzero(data.next_obs[:, entry] != data.obs[:, entry])
                longest = np.diff(changes, prepend=-1, append=len(data)).max() - 1
                allowed[entry] = LEAST_REPEATS + OVER_LONGEST * longest
        self.width = 2 * len(allowed)
        self.allowed = nn.Buffer(as_float(allowed.clip(max=1e9)))
        self.tiny = nn.Buffer(SETTLED * ensemble.change_stds())

    def forward(self, memory: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns which entries of `obs` [N, O] are frozen, and the next memory [N, 2 O]."""
        before, count = memory.chunk(2, dim=-1)
        change = (obs - before).abs()
        is_settling = change < self.tiny + 4 * torch.finfo(obs.dtype).eps * obs.abs()
        count = torch.where(change == 0, count + (count >= 0), -is_settling.float())
        return count >= self.allowed, torch.cat([obs, count], dim=-1)
