"""Runs a benchmark's cases seed by seed. Each finished one is a line of a JSON Lines file."""

import argparse
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"


def run_cases(name: str, cases: Mapping[str, Callable[[int], dict[str, Any]]], help: str) -> None:
    """Reads the command line, skips what is stored already, and prints all results."""
    parser = argparse.ArgumentParser(description=help)
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--seeds", default="0,1,2,3,4")
    parser.add_argument("--out", type=Path, default=RESULTS / f"{name}.jsonl")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    args.out.touch()
    for case in args.cases or cases:
        for seed in map(int, args.seeds.split(",")):
            rows = map(json.loads, args.out.read_text().splitlines())
            row = next((r for r in rows if (r["case"], r["seed"]) == (case, seed)), None)
            if row is None:
                row = {"case": case, "seed": seed, **cases[case](seed)}
                row = json.loads(json.dumps(row), parse_float=lambda x: float(f"{float(x):.4g}"))
                with args.out.open("a") as file:
                    print(json.dumps(row), file=file)
            print(row, flush=True)
