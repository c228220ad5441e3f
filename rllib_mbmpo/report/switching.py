"""The report's answer to "should I switch?": the policy beside the baseline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.counters import Comparison
from rllib_mbmpo.training.real_figures import BLOCK_STEPS, Intervals, real_figures
from rllib_mbmpo.training.verdict import BETTER, UNCLEAR, WORSE

HEADLINES = {
    BETTER: "The policy is better than the baseline",
    WORSE: "Keep the baseline: the policy does worse",
    UNCLEAR: "Keep the baseline for now: the data cannot tell",
}
COLUMNS = {
    "reward": "Return per step",
    "violations": "Share of steps past a limit",
    "move": "Mean move",
}


def _cell(interval: Sequence[float], least: float = -math.inf) -> str:
    mean, low, high = interval
    ends = f" <small>({max(low, least):.3g} to {high:.3g})</small>" if math.isfinite(low) else ""
    return f"{mean:.3g}{ends}"


def _row(who: str, kind: str, figures: Intervals) -> str:
    cells = (_cell(figures[name], -math.inf if name == "reward" else 0.0) for name in COLUMNS)
    return f"<tr><th>{who}</th><td>{kind}</td>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def section(agent: Agent, comparison: Comparison) -> str:
    """Returns the HTML."""
    verdict, reason = comparison.verdict, comparison.reason
    rows = [
        _row(who, "imagined", figures)
        for who, figures in (("Policy", comparison.policy), ("Baseline", comparison.baseline))
    ]
    real = {share: real_figures(agent, share) for share in (1.0, 0.0, None)}
    for share, who in ((1.0, "Policy, perturbed"), (0.0, "Baseline, perturbed"), (None, "The log")):
        if real[share][1]:
            rows.append(_row(who, f"real, {real[share][1]:,} steps", real[share][0]))
    if agent.counters.drifting:
        verdict, reason = UNCLEAR, "the plant has changed since the models were fitted"
    heads = "".join(f"<th>{label}</th>" for label in ("", "Source", *COLUMNS.values()))
    return (
        f'<section class="wide"><h2>Should I switch?</h2><p class="verdict {verdict}">'
        f"{HEADLINES[verdict]}: {escape(reason)}.</p><div><table><tr>{heads}</tr>{''.join(rows)}"
        f"</table></div><p>The policy's imagined gain per step, less any cost of moves, is "
        f"{_cell(comparison.gain)}; that range spans every member's. Brackets hold 95% intervals: "
        f"over start states for imagined runs of {comparison.steps} steps, and over blocks of "
        f"{BLOCK_STEPS} steps for real ones. This is no safety system: keep the plant's interlocks."
        "</p></section>"
    )
