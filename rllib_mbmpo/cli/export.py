"""`rllib export`."""

from pathlib import Path
from typing import Annotated

import typer

from rllib_mbmpo.cli.outputs import replacing
from rllib_mbmpo.errors import InputError


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run's folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="FILE.onnx, or FILE.csv, .tsv, .parquet or .npz.")
    ],
) -> None:
    """Write the policy as ONNX, or the real steps as a table."""
    from rllib_mbmpo.data.logs import WRITERS, write_log
    from rllib_mbmpo.storage.loading import load_actor
    from rllib_mbmpo.storage.onnx_export import export_onnx
    from rllib_mbmpo.storage.resuming import latest_state

    suffix = output.suffix.lower()
    if suffix != ".onnx" and suffix not in WRITERS:
        raise InputError(
            f"{output} must end in .onnx for the policy, or {', '.join(WRITERS)} for data."
        )
    with replacing(output) as file:
        if suffix == ".onnx":
            inputs, outputs = export_onnx(load_actor(checkpoint), file)
            content = f"the policy, from {', '.join(inputs)} to {', '.join(outputs)}"
        else:
            steps = latest_state(checkpoint)[0].transitions()
            write_log(file, steps)
            content = f"{len(steps):,} real steps"
    print(f"Wrote {output}: {content}.")
