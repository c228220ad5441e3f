"""Puts the figures and the verdict on one self-contained page."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.data.counters import Comparison
from rllib_mbmpo.diagnostics import figures, plant_figures
from rllib_mbmpo.plant.evidence import BLOCK_STEPS, Intervals, real_figures
from rllib_mbmpo.plant.verdict import BETTER, UNCLEAR, WORSE
from rllib_mbmpo.storage.checkpoint import Checkpoint

STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0 auto;
       max-width: 1200px; padding: 1rem 1.5rem; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { font-size: 1.1rem; margin: 0; }
p { color: #4a5565; margin: .2rem 0 .6rem; }
dl { display: flex; flex-wrap: wrap; gap: .8rem 2.5rem; padding: 1rem; background: #f2f5f9; }
dt { color: #4a5565; font-size: .85rem; } dd { margin: 0; font-size: 1.3rem; }
main { display: grid; gap: 2rem; grid-template-columns: repeat(auto-fit, minmax(min(100%, 480px), 1fr)); }
.wide { grid-column: 1 / -1; min-width: 0; } img { width: 100%; } section div { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; margin-bottom: .6rem; overflow-wrap: normal; }
th, td { text-align: left; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #dde3ea; }
.verdict { font-size: 1.15rem; color: inherit; padding: .6rem 1rem; background: #fdf3d7; }
.better { background: #e0f3e4; } .worse { background: #fbe3e0; }
"""
SUMMARY = {
    "Real training steps": "num_env_steps_sampled_lifetime",
    "Logged steps": "num_logged_steps",
    "Evaluation steps": "num_env_steps_evaluated_lifetime",
    "Imagined steps": "num_imagined_steps_lifetime",
    "Evaluation return": "evaluation/env_runners/episode_return_mean",
    "Model error": "dynamics/validation_error",
}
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


def render(checkpoint: Checkpoint, source: str) -> str:
    """Returns the HTML for a checkpoint. `source` says where it is."""
    history, agent = checkpoint.progress.history, checkpoint.agent()
    names = agent.obs.names
    sections = [
        _section(
            "Return against real steps",
            "Training episodes include exploration noise. Evaluation uses the deterministic policy.",
            figures.learning_curve(history),
        ),
        _section(
            "Imagined against real return",
            "If the imagined return stays well above the real one, the policy is exploiting errors "
            "of the models.",
            figures.imagined_against_real(history),
        ),
        _section(
            "Return before and after adaptation",
            "If the lines coincide, the members agree on what to do.",
            figures.adaptation(history),
        ),
        _section(
            "Time per phase",
            "Wall-clock time of each iteration. Sampling and evaluation are spent in the real env.",
            figures.time_per_phase(history),
        ),
    ]
    if comparison := checkpoint.progress.comparison:
        sections.insert(0, section(agent, comparison))
    if agent.counters.fits:
        shown = min(len(names), figures.MAX_PANELS)
        sections += [
            _section(
                "Predicted against real trajectories",
                f"From one observation and the real actions ({shown} of {len(names)} entries shown). "
                + (
                    "The newest episode, as the models predicted it before they were fitted to it."
                    if agent.calibration.preview_length
                    else "No episode has come since the first fit, so these are held-out steps, or "
                    "in a very small run, steps that were trained on."
                ),
                figures.trajectories(agent, names),
                wide=True,
            ),
            _section(
                "Error against rollout length",
                "Over stretches of the stored data. At 1, the error is as large as the data's own "
                "standard deviation. Replayed actions cannot correct an unstable plant, so there it grows "
                "even with good models.",
                figures.error_against_length(agent),
            ),
            _section(
                "Step responses",
                "Imagined, with 90% bands: from a typical real state, one action is raised by a tenth "
                "of its range and held. Check that the direction and the speed are your plant's.",
                plant_figures.step_responses(agent),
                wide=True,
            ),
            _section(
                "Where the data is thin",
                "Real and logged steps, on a logarithmic scale. Where bars are low or missing, the "
                "models guess. Dashed lines are limits.",
                plant_figures.coverage(agent),
                wide=True,
            ),
        ]
    last = history[-1] if history else {}
    facts = {"Iterations": len(history)} | {label: last.get(key) for label, key in SUMMARY.items()}
    summary = "".join(
        f"<div><dt>{label}</dt><dd>{value:{',' if isinstance(value, int) else '.4g'}}</dd></div>"
        for label, value in facts.items()
        if value is not None
    )
    title = escape(f"MB-MPO on {checkpoint.description['env_name']}")
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{STYLE}</style></head><body><h1>{title}</h1>"
        f"<p>{escape(source)}</p><dl>{summary}</dl><main>{''.join(sections)}</main></body></html>"
    )


def _section(title: str, advice: str, figure: Figure, wide: bool = False) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return (
        f'<section class="{"wide" if wide else "half"}"><h2>{title}</h2><p>{advice}</p>'
        f'<img alt="{title}" src="data:image/svg+xml;base64,{data}"></section>'
    )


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
