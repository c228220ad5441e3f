"""Runs the code of a page of the manual. `python -m ci.pages` renews the tutorials' output and plots."""

import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
# A block of code, and the block of output that may follow it at once.
BLOCK = re.compile(
    r"^(```(python|sh)\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.MULTILINE | re.DOTALL
)


def shell(command: str) -> str:
    """Runs `command` with this Python's programs, and returns what it has printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "RAY_ADDRESS": "local"}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"{command}\n{done.stderr}")
    return done.stdout


def copy_examples(folder: Path) -> None:
    """Gives `folder` the files of a clone that the pages use."""
    for name in ("examples", "tuned_examples"):
        shutil.copytree(ROOT / name, folder / name)


def run(page: str) -> list[str]:
    """Runs the blocks from top to bottom in the current folder, and returns each one's output."""
    names, outputs = {"__name__": "__main__"}, []
    for _, language, code, _ in BLOCK.findall(page):
        with redirect_stdout(io.StringIO()) as printed:
            if language == "python":
                exec(code, names)
            else:
                for line in code.splitlines():
                    if line.startswith(("rllib ", "python examples/")):
                        print(shell(line), end="")
        outputs.append(printed.getvalue())
    return outputs


def renew(tutorial: Path) -> None:
    """Replaces each block of output with today's, and the plots with those that the code saves."""
    text = tutorial.read_text()
    with TemporaryDirectory() as folder, chdir(folder):
        copy_examples(Path(folder))
        outputs = iter(run(text))
        for plot in Path().glob("*.png"):
            shutil.copy(plot, ROOT / "docs" / "images")

    def with_output(block: re.Match[str]) -> str:
        output = next(outputs).replace(folder + os.sep, "")
        return block[1] + (f"\n```text\n{output}```\n" if block[4] else "")

    tutorial.write_text(BLOCK.sub(with_output, text))


if __name__ == "__main__":
    for path in sys.argv[1:] or (ROOT / "docs" / "tutorials").glob("*.md"):
        renew(Path(path).absolute())
