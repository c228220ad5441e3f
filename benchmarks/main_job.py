"""Times the README's job from start to exit: as the command, and through `Trainer`.

    python -m benchmarks.main_job [--against CHECKOUT]

`--against` also times the command of another version, in turn with this one's. Needs idle cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

EXAMPLE = "tuned_examples/pendulum-mbmpo.yaml"
TRAINER = f"""
import sys
from ruamel.yaml import YAML
from rllib_mbmpo import Trainer
from rllib_mbmpo.diagnostics.results import flattened

(job,) = YAML(typ="safe").load(open({EXAMPLE!r})).values()
with Trainer(job["env"], **job["config"], seed=int(sys.argv[1])) as trainer:
    while True:
        result = flattened(trainer.train())
        if any(result.get(key, -1e9) >= value for key, value in job["stop"].items()):
            break
    trainer.save(sys.argv[2])
"""


def seconds(checkout: Path, seed: int, is_command: bool) -> float:
    """Runs the job in a new process, with the code in `checkout`."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "rllib_mbmpo", "train", "--run", "MBMPO", "-f", EXAMPLE]
        command += ["--local-dir", folder, "--config", json.dumps({"seed": seed})]
        arguments = command if is_command else ["-c", TRAINER, str(seed), folder]
        env, start = os.environ | {"PYTHONPATH": str(checkout.absolute())}, time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], cwd=checkout, env=env, check=True, capture_output=True
        )
        return time.perf_counter() - start


def main() -> None:
    """Prints the seconds of seeds 0-4, and their median."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    other, here = parser.parse_args().against, Path(__file__).parent.parent
    ways = {"command": (here, True), "Trainer": (here, False)}
    ways |= {f"command of {other}": (other, True)} if other else {}
    times = defaultdict(list)
    for seed in range(5):
        for name, (checkout, is_command) in ways.items():
            times[name].append(round(seconds(checkout, seed, is_command), 1))
    for name, found in times.items():
        print(f"{name}: {found}, median {median(found)} s")


if __name__ == "__main__":
    main()
