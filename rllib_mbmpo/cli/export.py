"""`rllib export` and `rllib report`."""

from pathlib import Path
from typing import Annotated

import typer

from rllib_mbmpo.cli.files import local_folder, replacing, uri_of
from rllib_mbmpo.cli.flags import DynamicsFn, MemberModel, PolicyModel, Unit, code_of
from rllib_mbmpo.errors import InputError


def export(
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoint or a run's folder, by path or URI.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="FILE.onnx, or FILE.csv, .tsv, .parquet or .npz.")
    ],
    fallback: Annotated[
        bool,
        typer.Option(
            "--fallback", "--guard", help="The graph takes a fallback_action, and gives a status."
        ),
    ] = False,
    unit: Unit = None,
    dynamics_fn: DynamicsFn = None,
    model: PolicyModel = None,
    dynamics_model: MemberModel = None,
) -> None:
    """Write the policy as ONNX, or the real steps as a table."""
    from rllib_mbmpo.cli.tables import SUFFIXES, write_log
    from rllib_mbmpo.control.onnx_export import export_onnx
    from rllib_mbmpo.loading import load_guard, load_policy
    from rllib_mbmpo.storage.checkpoint import Checkpoint
    from rllib_mbmpo.storage.resuming import latest_state
    from rllib_mbmpo.storage.run_folders import find_checkpoint

    suffix = output.suffix.lower()
    if suffix != ".onnx" and suffix not in SUFFIXES:
        raise InputError(
            f"{output} must end in .onnx for the policy, or {', '.join(SUFFIXES)} for data."
        )
    if fallback and suffix != ".onnx":
        raise InputError(f"--fallback guards a policy, so it needs an .onnx file, not {output}.")
    folder = local_folder(checkpoint)
    with replacing(output) as file:
        if suffix == ".onnx":
            code = code_of(dynamics_fn, model, dynamics_model)
            served = load_policy(folder, unit=unit, **code)
            source = load_guard(folder, unit, **code) if fallback else served.controller
            logs = Checkpoint.read(find_checkpoint(folder), prefixes=()).logs
            inputs, outputs = export_onnx(source, served.obs, served.action, logs, file)
            content = f"the policy, from {', '.join(inputs)} to {', '.join(outputs)}"
        else:
            steps = latest_state(folder)[0].transitions_of(unit)
            write_log(file, steps)
            content = f"{len(steps):,} real steps"
    print(f"Wrote {output}: {content}.")


def report(
    run: Annotated[str, typer.Argument(help="A checkpoint or a run's folder, by path or URI.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("report.html"),
    dynamics_fn: DynamicsFn = None,
    model: PolicyModel = None,
    dynamics_model: MemberModel = None,
) -> None:
    """Write one HTML page that shows how training went, and how far the models can be trusted."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is an HTML page, so {output} must end in .html.")
    from rllib_mbmpo.diagnostics.report import render
    from rllib_mbmpo.loading import labelled_code
    from rllib_mbmpo.storage.checkpoint import Checkpoint
    from rllib_mbmpo.storage.run_folders import find_checkpoint

    folder = find_checkpoint(local_folder(run))
    with replacing(output) as file:
        # People share the page, so it says no more of the place than the names of run and checkpoint.
        names = (
            (uri_of(folder) or folder.as_posix()).rpartition("@")[2].partition("?")[0].split("/")
        )
        checkpoint = Checkpoint.read(folder)
        code = labelled_code(code_of(dynamics_fn, model, dynamics_model), checkpoint)
        held = checkpoint.holdings_with(code, "rllib report")
        env_name = checkpoint.description["env_name"]
        page = render(held, checkpoint.progress, env_name, "/".join(names[-2:]))
        file.write_text(page, encoding="utf-8")
    print(f"Wrote {output}.")
