"""Says whether the policy is better than the baseline, or that the data cannot tell."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.evidence import (
    ReplayErrors,
    mean_interval,
    real_figures,
    real_gain,
    replay_errors,
    rows_at,
)
from rllib_mbmpo.control.limits import RISK, comes_near, move_sizes, violated
from rllib_mbmpo.control.step_tests import unidentified
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.ledger import IN_SERVICE, Ledger
from rllib_mbmpo.data.plant import Plant
from rllib_mbmpo.data.progress import Comparison
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.dynamics import Findings
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.learned_model import LearnedModel, Paths
from rllib_mbmpo.model.rollout import Act, closed_loop
from rllib_mbmpo.nets.actions import ActionHead

STARTS, RESET_SHARE, LONGEST = 32, 0.25, 100
SHARE_STEP = 0.5
CHANCE = 5.0  # From so few starts, a rare event's share may be off by this factor.
SETTLING_STEPS = 200
LEAST_SETTINGS = 5  # The values that an exogenous entry must take in turn for the data to count.
NOVEL = 1.0  # A step lies far outside the data from this many stds on.
# The most of a policy's steps that may lie there: for it to be called better, and to be tried at all.
MOST_NOVEL_SHARE, MOST_EXPLORED_SHARE = 0.2, 0.4
LEAST_TRIED, UNTRIED = 200, "the models favour the policy, but it has hardly acted on the plant yet"
UNSEEN = "the models favour the policy, but it leads further than the data reaches"
BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"


class Evidence(NamedTuple):
    """The real steps, and what the fits have inferred from them."""

    plant: Plant
    ledger: Ledger
    buffer: ReplayBuffer
    findings: Findings

    def steps_at(self, *shares: float) -> int:
        """Counts the steps since the last drift at any of the policy's `shares` of control."""
        return sum(len(rows_at(self.ledger.monitor, len(self.buffer), share)) for share in shares)

    @property
    def untested(self) -> list[int]:
        """The actions that the data does not identify, until the run has made its own test moves.

        From a closed loop's log, the models are then wrong in ways that their spread does not show.
        """
        is_tested = self.steps_at(0.0, 0.5, 1.0) >= LEAST_TRIED
        return [] if is_tested else unidentified(self.findings.uncertainty)


class Figures(NamedTuple):
    """The results of imagined runs, by member and start, [E, N]. Each is a mean over all steps.

    Attributes:
        reward: The env's; 0 after a termination.
        gain: The reward less any cost of moves.
        violations: Whether a limit is broken.
        risk: Whether the step is near one, though the start was not.
        move: The size of the action's change.
        novel: Whether the step lies far outside the data.
        alive: Whether the episode has not yet terminated.
    """

    reward: np.ndarray
    gain: np.ndarray
    violations: np.ndarray
    risk: np.ndarray
    move: np.ndarray
    novel: np.ndarray
    alive: np.ndarray


def compare(
    model: LearnedModel,
    baseline: Baseline,
    policy: Act,
    in_service: Act,
    evidence: Evidence,
    move_cost: float,
    seed: int,
) -> Comparison:
    """Runs both controllers in every member, from the same real states and with the same noise.

    Args:
        model: The newest.
        baseline: A copy that has taken no step.
        policy: The bare policy.
        in_service: The policy with its trims, at an episode's start.
        evidence: The real steps.
        move_cost: The setting `action_change_cost`.
        seed: Decides the starts and the noise.
    """
    buffer, window, size = evidence.buffer, model.window, model.size
    model, length = replace(model, bonus=None, costs=None), min(evidence.plant.horizon, LONGEST)
    rows = _start_rows(buffer, window.length, np.random.default_rng(seed))
    starts, exogenous = buffer.states(rows, window), buffer.exogenous(rows, length, window)
    noise = model.ensemble.noise((size, STARTS, length), torch_generator(seed))
    errors = replay_errors(model, buffer, evidence.findings.stale_rows, policy, length, seed)

    def run(act: Act) -> Figures:
        paths = model.roll_out(starts, closed_loop(act), length, noise, exogenous)
        return _figures(model.ensemble, paths, move_cost)

    def run_copies(baselines: list[Baseline]) -> Figures:
        return run(_acting(model, [one.copy() for _ in range(size) for one in baselines]))

    # The baseline may be reset with each episode, or have run for months. The policy must beat both.
    fresh = run_copies([_replayed(baseline, evidence.ledger.dataset, row) for row in rows])
    settled = run_copies(_settled(baseline, model, starts))
    theirs = Figures._make(np.where(fresh.gain.mean(0) > settled.gain.mean(0), fresh, settled))
    ours = run(in_service)
    gains = ours.gain - theirs.gain
    intervals = [mean_interval(member) for member in gains]
    low, high = min(i[1] for i in intervals), max(i[2] for i in intervals)
    verdict, reason = _verdict(evidence, window, ours, theirs, low, high)
    if verdict == BETTER and (doubt := _doubt(evidence, window, ours, theirs, low, errors, length)):
        verdict, reason = UNCLEAR, doubt
    shown = [
        {
            name: mean_interval(getattr(each, name).mean(0))
            for name in ("reward", "violations", "move")
        }
        for each in (ours, theirs)
    ]
    gain, real = [float(gains.mean()), low, high], real_gain(buffer, evidence.ledger.monitor)
    return Comparison(verdict, reason, gain, shown[0], shown[1], length, real)


def next_share(share: float, comparison: Comparison) -> float:
    """Returns the policy's weight in the next real actions, given its present `share`."""
    if comparison.verdict == WORSE:
        return 0.0
    # Only the policy's own steps can settle these two doubts.
    is_favoured = comparison.verdict == BETTER or comparison.reason in (UNTRIED, UNSEEN)
    return min(1.0, max(0.0, share + (SHARE_STEP if is_favoured else -SHARE_STEP)))


def _start_rows(buffer: ReplayBuffer, history_length: int, rng: np.random.Generator) -> np.ndarray:
    """Draws real steps, but none with a filled-in history: the linear prior is not fitted to those."""
    if history_length == 1:
        return buffer.draw_starts(STARTS, 1.0, RESET_SHARE, rng)
    whole = buffer.with_history(np.arange(len(buffer)), history_length)
    return buffer.draw_starts(STARTS, 1.0, 0.0, rng, among=whole)


def _acting(model: LearnedModel, baselines: list[Baseline]) -> Act:
    window, head = model.window, ActionHead(model.window.action).to(model.device)

    def act(state: Tensor) -> Tensor:
        seen = window.latest(state).cpu().numpy()
        wanted = np.array([baseline(obs) for baseline, obs in zip(baselines, seen, strict=True)])
        return head.limited(as_float(wanted).to(state.device), window.last_action(state))

    return act


def _replayed(baseline: Baseline, dataset: Dataset, row: int) -> Baseline:
    """Returns a copy of the baseline that has seen the episode's real steps before `row`."""
    baseline = baseline.copy()
    for obs in dataset.rows.steps.obs[dataset.episode_until(row, SETTLING_STEPS + 1)[:-1]]:
        baseline(obs)
    return baseline


def _settled(baseline: Baseline, model: LearnedModel, starts: Tensor) -> list[Baseline]:
    """Returns a copy of the baseline for each of `starts` [N, S], with its integral settled there."""
    baselines = [baseline.copy() for _ in starts]
    members = torch.arange(len(starts), device=model.device) % model.size
    act = closed_loop(_acting(model, baselines))
    model.walk(starts[:, None], act, SETTLING_STEPS, members=members)
    return baselines


def _figures(ensemble: Ensemble, paths: Paths, move_cost: float) -> Figures:
    window = ensemble.window
    states, actions, valid = paths.states[:, :, :-1], paths.actions, paths.valid
    gains = paths.rewards
    if move_cost:
        gains = gains - move_cost * move_sizes(window, states, actions)
    reached = window.latest(paths.states[:, :, 1:])
    per_step = (
        paths.rewards,
        gains,
        torch.from_numpy(violated(window.obs, reached.cpu().numpy())).to(valid.device),
        comes_near(ensemble, window.latest(states[:, :, 0]), reached),
        torch.cat([0 * actions[:, :, :1], actions.diff(dim=2)], dim=2).abs().mean(-1),
        ensemble.novelty(states, actions) > NOVEL,
        valid,
    )
    return Figures._make((values * valid).double().mean(-1).cpu().numpy() for values in per_step)


def _verdict(
    evidence: Evidence, window: Window, ours: Figures, theirs: Figures, low: float, high: float
) -> tuple[str, str]:
    data, plant = evidence.buffer.data, evidence.plant
    if names := [plant.action.names[index] for index in evidence.untested]:
        return UNCLEAR, f"the data does not show the effect of {', '.join(names)}"
    for index in window.exogenous:
        if (count := 1 + np.count_nonzero(np.diff(data.obs[:, index]))) < LEAST_SETTINGS:
            return UNCLEAR, f"{plant.obs.names[index]} takes only {count} value(s) in the data"
    if (ours.violations.mean(1) > theirs.violations.mean(1)).any():
        return WORSE, "in some member it breaks a limit more often"
    if high < 0:
        return WORSE, "it earns less in every member"
    if (novel := ours.novel.mean()) > MOST_EXPLORED_SHARE:
        return UNCLEAR, f"{novel:.0%} of its steps lie far outside the data"
    if ours.alive.mean() < theirs.alive.mean() and theirs.reward.mean() < 0:
        return UNCLEAR, "its episodes terminate sooner, and a termination stops the costs"
    if low <= 0:
        return UNCLEAR, "in some member its gain may be none"
    return BETTER, "in every member it earns more, and breaks no limit more often"


def _doubt(
    evidence: Evidence,
    window: Window,
    ours: Figures,
    theirs: Figures,
    least_gain: float,
    errors: ReplayErrors,
    span: int,
) -> str | None:
    """Returns a reason, from the real steps, to doubt the models' finding that the policy is better."""
    buffer, monitor = evidence.buffer, evidence.ledger.monitor
    real_at = partial(real_figures, buffer, monitor, window.obs)
    if errors.span < span / 2 and not len(buffer.terminal_rows):
        return f"the longest real segment has {errors.span} steps, too few to check {span} against"
    if not least_gain > errors.reward:
        return (
            f"over {span} real steps the models miss the reward by {errors.reward:.3g} a step, and "
            f"the gain may be only {least_gain:.3g}"
        )
    if (real := real_gain(buffer, monitor)) and real[2] < 0:
        return "the models favour the policy, but the real steps do not"
    usual = real_at(0.0)[0] or real_at(None)[0]
    imagined = mean_interval(theirs.reward.sum(0) / theirs.alive.sum(0).clip(1e-9))
    is_misjudged = bool(usual) and imagined[2] < usual["reward"][1] - least_gain
    if is_misjudged or theirs.novel.mean() > MOST_NOVEL_SHARE:
        return "in the models, the baseline does not behave as it does on the plant"
    if ours.risk.mean() > max(CHANCE * RISK, theirs.risk.mean()):
        return "it comes nearer to a limit than the models can predict"
    if ours.novel.mean() > MOST_NOVEL_SHARE:
        return UNSEEN
    if window.length > 1 and evidence.ledger.account.sampled_steps:
        return UNTRIED if evidence.steps_at(0.5, 1.0, IN_SERVICE) < LEAST_TRIED else None
    return None
