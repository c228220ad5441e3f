"""What `--resume` and `--restore` make of a run's folder. These start no Ray."""

import shutil

import pytest
from typer.testing import CliRunner

from rllib_mbmpo.cli import app
from rllib_mbmpo.cli.experiments import Experiment
from rllib_mbmpo.cli.planning import claim, plan
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import DATA, Run

POINT = "tests.toy_envs.Point"


@pytest.fixture
def experiment(tmp_path):
    stop = {"training_iteration": 2}
    return Experiment("run", env=POINT, local_dir=str(tmp_path), stop=stop, num_samples=2)


def started(experiment):
    """Leaves the folders of a run whose first trial has 30 saved steps and 30 journalled ones."""
    plans = plan(experiment, resume=False)
    assert claim(experiment, plans)
    run = Run(POINT, journal=plans[0].journal).trained()
    run.save(plans[0].journal.parent / "checkpoint_000000")
    run.collect()
    return run, [trial.journal.parent for trial in plans]


def test_each_trial_goes_on_from_its_journal_until_it_has_finished(experiment):
    run, (first, _) = started(experiment)
    plans = plan(experiment, resume=True)
    assert [(trial.resumed_steps, trial.is_finished) for trial in plans] == [
        (60, False),
        (None, False),
    ]
    assert (plans[0].folder, plans[0].journal) == (f"{first.name}+1", first / "journal")
    run.trained().save(first.with_name(plans[0].folder) / "checkpoint_000000")
    assert plan(experiment, resume=True)[0].is_finished


@pytest.mark.parametrize("loss", ["emptied", "deleted", "damaged"])
def test_a_lost_trial_is_refused_and_not_begun_again(experiment, loss):
    _, (first, _) = started(experiment)
    if loss == "damaged":
        (first / "checkpoint_000000" / FILE_NAME).write_bytes(b"")
    else:
        shutil.rmtree(first)
    if loss == "emptied":
        first.mkdir()
    with pytest.raises(
        InputError, match="is damaged" if loss == "damaged" else "nothing to resume"
    ):
        plan(experiment, resume=True)


def test_a_run_of_format_1_resumes_from_its_checkpoint(experiment, tmp_path):
    folder = tmp_path / "run" / "trial_20260101-000000_000" / "checkpoint_000001"
    shutil.copytree(DATA / "format-1" / "plain", folder)
    with pytest.warns(Warning, match="_001 has no checkpoint"):
        assert [trial.restore for trial in plan(experiment, resume=True)] == [folder, None]
    shutil.copytree(folder, newer := folder.with_name("checkpoint_000002"))
    (newer / FILE_NAME).write_bytes(b"PK")
    with pytest.raises(InputError, match=r"checkpoint_000002.* is damaged"):
        plan(experiment, resume=True)


def test_two_runs_in_one_second_get_folders_of_their_own(experiment):
    first, second = (plan(experiment, resume=False) for _ in range(2))
    second[0].folder = first[0].folder
    assert claim(experiment, first) and not claim(experiment, second)
    again = plan(experiment, resume=False)
    assert claim(experiment, again) and again[0].folder > first[1].folder


def test_export_and_restore_take_a_runs_journal_and_not_a_named_checkpoints(experiment, tmp_path):
    _, (first, _) = started(experiment)
    for source, steps in [(first, 60), (first / "checkpoint_000000", 30)]:
        command = ["export", str(source), "-o", str(tmp_path / "steps.csv")]
        assert f"{steps} real steps" in CliRunner().invoke(app, command).output
        experiment.restore = str(source)
        assert claim(experiment, plans := plan(experiment, resume=False))
        assert len(Checkpoint.read(plans[1].restore).transitions()) == steps


def test_a_uri_stands_for_a_runs_folder(experiment, tmp_path):
    _, (first, _) = started(experiment)
    (first / "checkpoint_000000" / "algorithm_state.pkl").touch()  # As in a save by Tune.
    experiment.local_dir, experiment.num_samples = f"fsspec+local://{tmp_path}", 1
    (trial,) = plan(experiment, resume=True)
    assert trial.resumed_steps == 30 and trial.folder.endswith("+1")
    assert Checkpoint.read(trial.restore).account.real_steps == 30

    uri, output = f"fsspec+local://{first}/checkpoint_000000", tmp_path / "steps.csv"
    done = CliRunner().invoke(app, ["export", uri, "-o", str(output)])
    assert "30 real steps" in done.output
    experiment.restore, experiment.name = uri, "other"
    assert Checkpoint.read(plan(experiment, resume=False)[0].restore).account.real_steps == 30
    assert (
        claim(experiment, plans := plan(experiment, resume=False)) and plans[0].restore_uri == uri
    )
    with pytest.raises(InputError, match=r"no run to resume in fsspec\+local"):
        plan(experiment, resume=True)
