"""What a file tells a stranger, and what a stranger's file can do."""

import json
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import onnx
import pytest

import rllib_mbmpo
from rllib_mbmpo import MBMPO, Trainer
from rllib_mbmpo.cli.export import export
from rllib_mbmpo.cli.tables import write_log
from rllib_mbmpo.config.privacy import masked, revealed
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo import rllib_files
from tests.helpers import ROOT, Run, small_config
from tests.toy_envs import Point

SECRET = "quince-0815"
REMOTE = "tests.storage.test_sharing.Remote"


class Remote(Point):
    def __init__(self, config):
        self.config = dict(config)


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    archives = [zipfile.ZipFile(path) for path in files if path.suffix == ".npz"]
    unpacked = [archive.read(name) for archive in archives for name in archive.namelist()]
    return b"".join([*map(Path.read_bytes, files), *unpacked])


@pytest.mark.parametrize(
    "config",
    [
        {"plc": {"Password": SECRET}},
        {"apiKey": SECRET},
        {"credentials": ["me", SECRET]},
        {"url": f"opc.tcp://me:{SECRET}@plc:4840"},
        {"dsn": f"Server=db;Uid=me;Pwd={SECRET};"},
        {"headers": [f"Authorization: Bearer {SECRET}"]},
    ],
)
def test_a_secret_is_stored_nowhere_and_is_asked_for_again(tmp_path, config):
    saved = Run(REMOTE, env_config=config | {"gain": 2}).trained().save(tmp_path)
    assert SECRET.encode() not in contents(tmp_path)
    with pytest.raises(InputError, match=f"env_config\\['{next(iter(config))}'.* is a secret"):
        Trainer.load(saved).train()
    assert Run.load(saved, env_config=config).simulator.env.config == config | {"gain": 2}


def test_ordinary_settings_are_not_taken_for_secrets_or_paths():
    config = {"bypass": "open", "tokens": 5, "topic": "/cmd_vel/x", "passengers": "few"}
    assert masked(config) == config
    assert revealed(masked({"xml": ROOT / "a.xml"})) == {"xml": ROOT / "a.xml"}


def test_a_local_path_comes_back_for_its_author_alone(tmp_path, monkeypatch):
    write_log(tmp_path / "log.csv", Run().fit().buffer.data)
    paths = {"journal": tmp_path / "steps", "initial_data": tmp_path / "log.csv"}
    config = {"model_file": str(tmp_path / "rig.xml")}
    saved = Run(REMOTE, env_config=config, **paths).trained().save(tmp_path / "saved")
    assert bytes(tmp_path) not in contents(saved)
    assert Run.load(saved, journal=False).simulator.env.config == config
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    with pytest.raises(InputError, match="model_file'] is a path on its author's machine"):
        Run.load(saved, journal=False).train()


def test_rllibs_pickles_hold_neither(build, tmp_path):
    class Local(Remote):
        def close(self):
            return __file__

    config = {"token": SECRET, "xml": str(tmp_path / "rig.xml")}
    saved = build(small_config(Local, env_config=config, journal=tmp_path / "j")).save_to_path(
        tmp_path / "saved"
    )
    assert not any(
        part in contents(saved) for part in (SECRET.encode(), bytes(tmp_path), bytes(ROOT))
    )
    with pytest.raises(InputError, match="is a secret"):
        MBMPO.from_checkpoint(saved)
    again = MBMPO.from_checkpoint(saved, config={"env_config": {"token": "new"}})
    assert again.train()["training_iteration"] == 1
    assert again.config.env_config == config | {"token": "new"}
    again.stop()


def test_nor_does_an_env_instance_in_them(build, tmp_path):
    rig = {"xml": str(tmp_path / "rig.xml")}
    saved = build(small_config(Remote(rig))).save_to_path(tmp_path / "saved")
    assert bytes(tmp_path) not in contents(saved)
    assert rllib_files.read_algorithm(Path(saved), {})[1].env.config == rig
    saved = build(small_config(Remote({"password": SECRET}))).save_to_path(tmp_path / "other")
    assert SECRET.encode() not in contents(saved)
    with pytest.raises(InputError, match=r"env cannot be .* holds a password"):
        MBMPO.from_checkpoint(saved)
    MBMPO.from_checkpoint(saved, config={"env": Remote(rig)}).stop()


@pytest.mark.parametrize("setting", ["env_config", "evaluation_config"])
def test_given_an_env_no_other_that_the_file_names_is_built(tmp_path, setting):
    named = {setting: {"env": "tests.toy_envs.Gusty"}}
    saved = Trainer(REMOTE, evaluation_interval=1, **named).save(tmp_path)
    with pytest.raises(InputError, match=f"{setting} .tests.toy_envs.Gusty"):
        Trainer.load(saved, Remote).train()


def test_a_load_makes_no_folder(tmp_path):
    saved = Run(journal=tmp_path / "theirs").save(tmp_path / "saved")
    (tmp_path / "theirs").rename(tmp_path.with_name(f"{tmp_path.name}-away"))
    before = set(tmp_path.rglob("*"))
    Trainer.load(saved, Point).close()
    Trainer.load(saved, Point, journal=tmp_path / "mine").close()
    assert set(tmp_path.rglob("*")) == before


def test_a_minari_datasets_env_is_not_imported(tmp_path):
    with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
        group = file.create_group("episode_0")
        group.update(
            observations=np.arange(4.0)[:, None], actions=np.zeros((3, 1)), rewards=[1.0] * 3
        )
        group.update(terminations=[False] * 3, truncations=[False, False, True])
    spec = gym.envs.registration.EnvSpec("Trap-v0", "absent_module:Trap").to_json()
    about = {"data_format": "hdf5", "total_episodes": 1, "env_spec": spec}
    (tmp_path / "metadata.json").write_text(json.dumps(about))
    assert Run().add_data(tmp_path) == 3


def test_an_onnx_file_names_no_path_and_asks_for_the_oldest_runtime(tmp_path):
    export(Run().trained().save(tmp_path), tmp_path / "policy.onnx")
    content = (tmp_path / "policy.onnx").read_bytes()
    assert bytes(Path(rllib_mbmpo.__file__).parent) not in content and b".py" not in content
    assert onnx.load(tmp_path / "policy.onnx").ir_version == 8
