"""Recognises an env that states no time limit, and reports reaching it as `terminated`."""

import numpy as np

from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.errors import warn

# A few short episodes may well be equally long by chance.
CONVINCING_STEPS, LEAST_LENGTH = 60, 5


def mend_clock_ends(buffer: RealBuffer, known: int) -> int:
    """Makes truncations of the ends at that limit. Returns it: `known`, one found now, or 0."""
    ends = buffer.terminal_rows
    lengths = ends + 1 - buffer.first_rows(ends)
    if not known and len(ends) > 1 and lengths.min() == lengths.max() >= LEAST_LENGTH:
        starts, stops = buffer.data.episode_bounds()
        if lengths.sum() >= CONVINCING_STEPS and (stops - starts).max() == lengths[0]:
            known = int(lengths[0])
            warn(
                f"Every episode terminates after exactly {known} steps. That is taken for a time "
                "limit, and so for a truncation. Return it as `truncated`, or set horizon."
            )
    buffer.truncate_instead(np.asarray(ends[lengths == known]))
    return known
