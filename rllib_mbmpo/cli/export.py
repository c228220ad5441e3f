"""`rllib export`."""

from pathlib import Path
from typing import Annotated

import typer

from rllib_mbmpo.cli.fetching import local_folder
from rllib_mbmpo.cli.outputs import replacing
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
) -> None:
    """Write the policy as ONNX, or the real steps as a table."""
    from rllib_mbmpo.data.export import SUFFIXES, write_log
    from rllib_mbmpo.storage.loading import load_actor, load_guard
    from rllib_mbmpo.storage.onnx_export import export_onnx
    from rllib_mbmpo.storage.resuming import latest_state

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
            inputs, outputs = export_onnx((load_guard if fallback else load_actor)(folder), file)
            content = f"the policy, from {', '.join(inputs)} to {', '.join(outputs)}"
        else:
            steps = latest_state(folder)[0].transitions()
            write_log(file, steps)
            content = f"{len(steps):,} real steps"
    print(f"Wrote {output}: {content}.")
