"""Finds a user's reward and termination functions, calls them on rows, and checks them."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.env.interrupts import exit_as_error
from rllib_mbmpo.env.making import Env, layers
from rllib_mbmpo.errors import InputError

MAX_CHECKED_ROWS = 5_000


@dataclass(frozen=True)
class UserFunction:
    """A batched NumPy function, called in the env's own structure and units.

    Attributes:
        function: The user's code.
        name: The function's name in messages.
        flats: The flat form of each argument.
        dtype: The type of the function's result.
        context: Entered for each call.
    """

    function: Callable[..., Any]
    name: str
    flats: tuple[FlatSpace, ...]
    dtype: type[np.generic]
    context: Callable[[], AbstractContextManager[object]] = nullcontext

    def on_rows(self, *rows: np.ndarray) -> np.ndarray:
        """Maps flat arguments, each [N, C], to [N]."""
        count = len(rows[0])
        arguments = [flat.unflatten(part) for flat, part in zip(self.flats, rows, strict=True)]
        try:
            with self.context(), exit_as_error(self.name):
                result = np.asarray(self.function(*arguments))
        except Exception as error:
            error.add_note(f"{self.name} was given NumPy batches of {count} steps, a row per step.")
            raise
        if result.shape != (count,):
            raise InputError(
                f"{self.name} returned shape {result.shape} for a batch of {count} steps, but must "
                f"return one value per step, shape ({count},). Index columns as obs[:, 0]."
            )
        return result.astype(self.dtype)

    def __call__(self, *rows: Tensor) -> Tensor:
        """Maps flat tensors, each [N, C] and on any device, to [N]."""
        result = self.on_rows(*(part.cpu().numpy() for part in rows))
        return torch.from_numpy(result).to(rows[0].device)


def find_method(env: Env, name: str, arity: int) -> tuple[Callable[..., Any] | None, str | None]:
    """Looks through the wrappers for a method `name` that takes `arity` arguments.

    Returns:
        The method or None, and why one of that name was passed over, if one was.
    """
    for layer in layers(env):
        is_defined = inspect.getattr_static(layer, name, None) is not None
        method = getattr(layer, name, None) if is_defined else None
        if not callable(method) or (name == "reward" and isinstance(layer, gym.RewardWrapper)):
            continue
        label = f"{type(layer).__name__}.{name}"
        if not takes(method, arity):
            return None, f"{label} is not used, since it does not take {arity} argument(s)."
        outer = list(layers(env))
        outer = outer[: outer.index(layer)]
        if changer := next((w for w in outer if _changes_meaning(w, name)), None):
            return None, f"{label} is not used, since {type(changer).__name__} wraps it."
        return method, None
    return None, None


def _changes_meaning(wrapper: Any, name: str) -> bool:
    if name == "reward" and isinstance(wrapper, gym.RewardWrapper | gym.ActionWrapper):
        return True
    changed = wrapper.observation_space != wrapper.env.observation_space
    return changed or isinstance(wrapper, gym.ObservationWrapper)


def takes(function: Callable[..., Any], arity: int) -> bool:
    """Says whether `function` can be called with `arity` positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * arity)
    except TypeError:
        return False
    except ValueError:  # Built-in functions may have no signature to check.
        pass
    return True


def disagreements(
    reward: UserFunction | None, termination: UserFunction | None, real: Transitions
) -> list[str]:
    """Compares the functions with what `step()` returned, and describes each difference."""
    real, found = real[:MAX_CHECKED_ROWS], []
    if reward:
        given = reward.on_rows(real.obs, real.action, real.next_obs)
        tolerance = 1e-3 * np.abs(real.reward).mean() + 1e-4 * np.abs(real.reward) + 1e-12
        difference = np.nan_to_num(np.abs(given - real.reward), nan=np.inf)
        if wrong := int((difference > tolerance).sum()):
            worst = difference.argmax()
            found.append(
                f"{reward.name} disagrees with step() on {wrong} of {len(real)} real steps. At "
                f"worst it gives {given[worst]:.6g} where step() gave {real.reward[worst]:.6g}. "
                "The policy learns from the function: mend it, or remove it to learn the reward."
            )
    if termination:
        ended = termination.on_rows(real.next_obs)
        early = (ended & ~real.terminated).sum()
        missed = (~ended & real.terminated & ~real.is_unfinished).sum()
        if early or missed:
            found.append(
                f"{termination.name} disagrees with step() on {early + missed} of {len(real)} real "
                f"steps: it ends {early} that went on, and misses {missed} of "
                f"{real.terminated.sum()} terminations. Mend it, or remove it to learn termination."
            )
    return found
