import shutil

import numpy as np
import pytest

from rllib_mbmpo.config.options import FLAT, NESTED, as_options, parse
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.errors import InputError
from tests.helpers import ROOT, python

DECLARED = [*FLAT.values(), *(each for group in NESTED.values() for each in group.values())]


def test_the_defaults_pass_their_own_checks():
    assert parse(as_options(Settings())) == Settings()


def test_numbers_of_any_kind_are_taken_and_text_is_not():
    settings = parse({"num_tasks": np.int64(3), "history_length": 2.0, "lr": np.float32(0.5)})
    assert repr((settings.num_tasks, settings.history_length, settings.meta.lr)) == "(3, 2, 0.5)"
    for declared in DECLARED:
        if "number" in declared.takes:
            for value in ("1", True, float("nan")):
                with pytest.raises(InputError, match=f"{declared.name} must be"):
                    declared.checked(value)


USES = """
from pathlib import Path
from ci.config_tables import table
from rllib_mbmpo import MBMPOConfig, Trainer
from rllib_mbmpo.cli.experiments import read_experiments
from rllib_mbmpo.mbmpo.validation import settings_of, without_effect

Path("file.yaml").write_text("patience: 6")
fluent = MBMPOConfig().training(patience=5)
from_file = MBMPOConfig().update_from_dict(read_experiments(Path("file.yaml"))[0].config)
loaded = Trainer.load(Trainer("Pendulum-v1", patience=7).save("saved"))
found = [settings_of(fluent), settings_of(from_file), loaded._run.held.settings]
print([settings.meta.patience for settings in found], without_effect(fluent), table(["training"]))
try:
    fluent.training(patience=0).validate()
except ValueError as error:
    print(error)
"""


def test_a_new_setting_takes_one_declaration(tmp_path):
    for folder in ("rllib_mbmpo", "ci"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    file, line = tmp_path / "rllib_mbmpo" / "config" / "settings.py", "    num_maml_steps: "
    new = '    patience: Count = setting(3, "how long to wait")\n'
    file.write_text(file.read_text().replace(line, new + line))
    printed = python(USES, cwd=tmp_path)
    assert "[5, 6, 7] {}" in printed
    assert "| `patience` | `3` | how long to wait | a whole number of at least 1 |" in printed
    assert "patience must be a whole number of at least 1, but is 0" in printed
