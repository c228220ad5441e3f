"""Puts the figures and the verdict on one self-contained page."""

import base64
import io
import warnings
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from rllib_mbmpo.control.evidence import BLOCK_STEPS, Intervals, real_figures
from rllib_mbmpo.control.verdict import BETTER, UNCLEAR, WORSE
from rllib_mbmpo.data.ledger import IN_SERVICE
from rllib_mbmpo.data.progress import Comparison, Progress
from rllib_mbmpo.diagnostics import figures, plant_figures
from rllib_mbmpo.diagnostics.results import unit_figures
from rllib_mbmpo.holdings import Holdings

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


def render(held: Holdings, progress: Progress, env_name: str, source: str) -> str:
    """Returns the HTML for a run. `source` says where its checkpoint is."""
    history = progress.history
    names = held.obs.names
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
    if held.state.dynamics.findings.fits:
        shown = min(len(names) - len(held.state.window.exogenous), figures.MAX_PANELS)
        sections += [
            _section(
                "Predicted against real trajectories",
                f"From one observation and the real actions ({shown} of {len(names)} entries shown). "
                + (
                    "The newest episode, as the models predicted it before they were fitted to it."
                    if held.state.dynamics.calibration.preview_length
                    else "No episode has come since the first fit, so these are held-out steps, or "
                    "in a very small run, steps that were trained on."
                ),
                figures.trajectories(held, names),
                wide=True,
            ),
            _section(
                "Error against rollout length",
                "Over stretches of the stored data. At 1, the error is as large as the data's own "
                "standard deviation. Replayed actions cannot correct an unstable plant, so there it "
                "grows even with good models.",
                figures.error_against_length(held),
            ),
            _section(
                "Step responses",
                "Imagined, with 90% bands: from a typical real state, one action is moved and held. "
                "The gain is that at the last step, and dead times are in steps. Check them against "
                "what you know of the plant.",
                plant_figures.step_responses(held),
                wide=True,
            ),
            _section(
                "Where the data is thin",
                "Real and logged steps, on a logarithmic scale. Where bars are low or missing, the "
                "models guess. Dashed lines are limits.",
                plant_figures.coverage(held),
                wide=True,
            ),
        ]
    last = history[-1] if history else {}
    facts = {"Iterations": progress.iteration} | {
        label: last.get(key) for label, key in SUMMARY.items()
    }
    comparison = progress.comparison
    if comparison and len(held.ledger.monitor.alarms) > held.state.dynamics.findings.alarms_seen:
        comparison = comparison._replace(
            verdict=UNCLEAR, reason="the plant has changed since the models were fitted"
        )
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("rllib_mbmpo", "diagnostics"), autoescape=True
    )
    return pages.get_template("report.html").render(
        title=f"MB-MPO on {env_name}",
        source=source,
        facts={
            k: format(v, "," if isinstance(v, int) else ".4g")
            for k, v in facts.items()
            if v is not None
        },
        comparison=comparison,
        headline=comparison and HEADLINES[comparison.verdict],
        controllers=comparison and _controllers(held, comparison),
        block_steps=BLOCK_STEPS,
        units=unit_figures(held, progress, ()),
        margins=plant_figures.margins(held),
        sections=[section for section in sections if section],
    )


def _section(title: str, advice: str, figure: Figure | None, wide: bool = False) -> dict[str, Any]:
    if figure is None:
        return {}
    svg = io.BytesIO()
    # Text stays text, so the browser's fonts show the characters that Matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return {
        "title": title,
        "advice": advice,
        "svg": base64.b64encode(svg.getvalue()).decode(),
        "wide": wide,
    }


def _controllers(held: Holdings, comparison: Comparison) -> list[tuple[str, str, Intervals]]:
    rows = [
        ("Policy", "imagined", comparison.policy),
        ("Baseline", "imagined", comparison.baseline),
    ]
    names = {1.0: "Policy, perturbed", 0.0: "Baseline, perturbed", IN_SERVICE: "Policy, in service"}
    for share, who in [*names.items(), (None, "The log")]:
        real, count = real_figures(held.buffer(), held.ledger.monitor, held.state.window.obs, share)
        rows += [(who, f"real, {count:,} steps", real)] * bool(count)
    return rows
