"""`rllib report`."""

from pathlib import Path
from typing import Annotated

import typer

from rllib_mbmpo.cli.fetching import local_folder, uri_of
from rllib_mbmpo.cli.outputs import replacing
from rllib_mbmpo.errors import InputError


def report(
    run: Annotated[str, typer.Argument(help="A checkpoint or a run's folder, by path or URI.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("report.html"),
) -> None:
    """Write one HTML page that shows how training went, and how far the models can be trusted."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is an HTML page, so {output} must end in .html.")
    from rllib_mbmpo.report.page import render
    from rllib_mbmpo.storage.checkpoint import Checkpoint
    from rllib_mbmpo.storage.run_folders import find_checkpoint

    folder = find_checkpoint(local_folder(run))
    with replacing(output) as file:
        # People share the page, so it says no more of the place than the names of run and checkpoint.
        names = (
            (uri_of(folder) or folder.as_posix()).rpartition("@")[2].partition("?")[0].split("/")
        )
        file.write_text(render(Checkpoint.read(folder), "/".join(names[-2:])), encoding="utf-8")
    print(f"Wrote {output}.")
