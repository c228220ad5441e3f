"""What `rllib train` is asked to run, from a file and flags. Imports no Ray."""

import re
import runpy
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rllib_mbmpo.cli.yaml_files import read_yaml
from rllib_mbmpo.errors import InputError, suggestion

OTHER_NAMES = {
    "algo": "run",
    "checkpoint_frequency": "checkpoint_freq",
    "checkpoint_score_attribute": "checkpoint_score_attr",
    "num_to_keep": "keep_checkpoints_num",
    "storage_path": "local_dir",
}
NESTED_SETTINGS = {"dynamics_model", "env_config", "evaluation_config", "model"}


@dataclass
class Experiment:
    """One experiment. The fields up to `restore` are also the keys of an experiment file."""

    name: str = ""
    run: str = "MBMPO"
    env: Any = None
    config: dict[str, Any] = field(default_factory=dict)
    stop: dict[str, float] = field(default_factory=dict)
    num_samples: int = 1
    max_failures: int = 0
    local_dir: str = "~/ray_results"
    checkpoint_freq: int = 1
    checkpoint_at_end: bool = True
    keep_checkpoints_num: int | None = 3
    checkpoint_score_attr: str | None = None
    restore: str | None = None
    _source: Path | None = None
    _lines: dict[str, int] = field(default_factory=dict)

    def update(self, values: Mapping[str, Any]) -> None:
        """Applies a file's keys or the flags. `config` is merged; everything else is replaced."""
        for given, value in values.items():
            key = OTHER_NAMES.get(given, given)
            if key in ("config", "stop", "checkpoint_config") and not isinstance(
                value, dict | None
            ):
                raise InputError(f"{given} must hold `key: value` pairs, but is {value!r}.")
            if key == "checkpoint_config":
                self.update(value or {})
            elif key == "config":
                self.config = _merged(self.config, value or {})
                self.env = self.config.pop("env", self.env)
            elif key == "stop":
                self.stop = dict(_criteria(value or {}))
            elif key not in KEYS:
                raise InputError(
                    f"An experiment has no key {given!r}.{suggestion(given, KEYS)} Settings of the "
                    "algorithm belong under `config`."
                )
            else:
                setattr(self, key, _checked(given, key, value))

    @contextmanager
    def naming_the_line(self) -> Iterator[None]:
        """Adds the file to an error, and the line of the key that it speaks of."""
        try:
            yield
        except InputError as error:
            if self._source is None:
                raise
            words = re.findall(r"'([^']+)'", str(error))[:1] + re.findall(r"[\w/]+", str(error))
            line = next((f", line {self._lines[w]}" for w in words if w in self._lines), "")
            raise InputError(f"{self._source}{line}: {error}") from None


KEYS = [f.name for f in fields(Experiment) if not f.name.startswith("_")] + ["checkpoint_config"]
LEAST = {"num_samples": 1, "max_failures": -1, "checkpoint_freq": 0, "keep_checkpoints_num": 1}


def _checked(given: str, key: str, value: Any) -> Any:
    if key == "env" or (
        value is None and key in ("keep_checkpoints_num", "checkpoint_score_attr", "restore")
    ):
        return value
    if key in LEAST:
        is_right = type(value) is int and value >= LEAST[key]
        wanted = f"a whole number from {LEAST[key]}"
    elif key == "checkpoint_at_end":
        is_right, wanted = isinstance(value, bool), "true or false"
    else:
        is_right, wanted = isinstance(value, str), "text"
    if not is_right:
        raise InputError(f"{given} must be {wanted}, but is {value!r}.")
    return value


def _criteria(stop: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in stop.items():
        if isinstance(value, dict):
            yield from _criteria(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", value
        else:
            raise InputError(
                f"The criterion {key!r} under stop must be a number, but is {value!r}."
            )


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = all(isinstance(v, dict) and "grid_search" not in v for v in (value, base.get(key)))
        result[key] = _merged(base[key], value) if both else value
    return result


EXAMPLES = Path(__file__).parents[1] / "tuned_examples"


def read_experiments(path: Path) -> list[Experiment]:
    """Reads named experiments, one unnamed one, a flat config, or a Python file with `config`."""
    if not path.exists() and path.parent == Path(EXAMPLES.name) and (EXAMPLES / path.name).exists():
        path = EXAMPLES / path.name
    if path.suffix == ".py":
        return [_from_python(path)]
    data, lines = read_yaml(path)
    reserved = {*KEYS, *OTHER_NAMES}
    is_named = all(
        isinstance(v, dict) and k not in reserved | NESTED_SETTINGS for k, v in data.items()
    )
    if not data:
        raise InputError(f"{path} holds no experiment.")
    experiments = []
    for name, body in data.items() if is_named else [(path.stem, data)]:
        own = {
            p[-1]: n for p, n in lines.items() if not is_named or (len(p) > 1 and p[0] == str(name))
        }
        experiment = Experiment(name=str(name), _source=path, _lines=own)
        if not is_named and "config" not in body:
            settings = {key: value for key, value in body.items() if key not in reserved}
            body = {key: value for key, value in body.items() if key in reserved} | {
                "config": settings
            }
        with experiment.naming_the_line():
            experiment.update(body)
        experiments.append(experiment)
    return experiments


def _from_python(path: Path) -> Experiment:
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        frames = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        line = frames[-1] if frames else getattr(error, "lineno", None)
        where = f"{path}, line {line}" if line else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from None
    config: Any = names.get("config")
    if not hasattr(config, "algo_class"):
        raise InputError(
            f"{path} must define `config`, such as an MBMPOConfig, and may define `stop`."
        )
    experiment = Experiment(name=path.stem, run=config.algo_class.__name__, _source=path)
    with experiment.naming_the_line():
        experiment.update({"config": config.to_dict(), "stop": names.get("stop")})
    return experiment
