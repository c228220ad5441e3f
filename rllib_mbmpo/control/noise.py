"""The noise on real actions. Colour holds a direction long enough to show its effect."""

import torch
from torch import Tensor

from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.nets.actions import ActionHead

NOISE_BLOCK = 256
COLOUR = 0.7  # 0 is white, and 1 pink.


class Draws:
    """One row of randomness per step, drawn a block at a time."""

    def __init__(self, head: ActionHead, seed: int, colour: float = 0.0) -> None:
        self._head, self._seed, self._colour = head, seed, colour
        self._number, self._block = -1, torch.zeros(0).split(1)

    def at(self, step: int) -> Tensor:
        """Returns the noise of `step`, [1, D]."""
        if (number := step // NOISE_BLOCK) != self._number:
            seed = derive_seed(self._seed, Purpose.EPISODE, number) if number else self._seed
            noise = self._head.noise((NOISE_BLOCK,), torch_generator(seed))
            if self._colour:
                normal, gumbel = noise.tensor_split([self._head.num_quantities], dim=1)
                noise = torch.cat(
                    [coloured(normal, self._colour), _coloured_gumbel(gumbel, self._colour)], dim=1
                )
            self._number, self._block = number, noise.split(1)
        return self._block[step % NOISE_BLOCK]


def coloured(white: Tensor, exponent: float) -> Tensor:
    """Filters `white` [steps, A] to a power of 1 / frequency ** exponent, at the same variance."""
    if not white.numel():
        return white
    amplitude = torch.fft.fftfreq(len(white)).abs().clamp(min=1 / len(white)) ** (-exponent / 2)
    amplitude /= amplitude.square().mean().sqrt()
    filtered: Tensor = torch.fft.ifft(torch.fft.fft(white, dim=0) * amplitude[:, None], dim=0)
    return filtered.real


def _coloured_gumbel(white: Tensor, exponent: float) -> Tensor:
    """Colours Gumbel noise through normal ranks: each class keeps its chance, but comes in runs."""
    normal = torch.special.ndtri(white.double().neg().exp().neg().exp()).clamp(-6, 6)
    log_ranks: Tensor = torch.special.log_ndtr(coloured(normal, exponent))
    return log_ranks.neg().log().neg().to(white)
