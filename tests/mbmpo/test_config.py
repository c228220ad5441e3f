import pickle

import pytest
from gymnasium.spaces import Box
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rllib_mbmpo import MBMPO, MBMPOConfig, Trainer
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo.resources import shrunk
from rllib_mbmpo.mbmpo.validation import settings_of, without_effect


def test_the_defaults_are_the_cores_and_survive_a_dict():
    for config in (MBMPOConfig(), MBMPOConfig().update_from_dict(MBMPOConfig().to_dict())):
        assert settings_of(config) == Settings()
        assert without_effect(config) == {}


def test_settings_reach_the_core_through_every_kind_of_copy():
    config = MBMPOConfig().training(
        max_log_std=-1,  # RLlib's own mark for "deprecated".
        use_gae=False,
        train_batch_size_per_learner=77,
        dynamics_model={"ensemble_size": 2},
        model={"use_lstm": True, "lstm_use_prev_action_reward": True},
        vf_clip_param=0.5,
    )
    config.training(dynamics_model={"lr": 0.5})
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
    copies = [
        MBMPOConfig.from_state(config.get_state()),
        MBMPOConfig.from_dict(config.to_dict()),
        pickle.loads(pickle.dumps(config)),
    ]
    for copy in (config, *copies):
        settings = settings_of(copy)
        assert (settings.meta.max_log_std, settings.meta.at(0).lambda_) == (-1, 1)
        assert (settings.dynamics.ensemble_size, settings.dynamics.lr) == (2, 0.5)
        assert (settings.train_batch_size, settings.network.fcnet_hiddens) == (77, (8,))
        assert settings.network.lstm_use_prev_action and settings.network.lstm_use_prev_reward
        assert list(without_effect(copy)) == ["vf_clip_param"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inner_lrr": 1}, "Did you mean 'inner_lr'"),
        ({"num_wokers": 1}, "Did you mean 'num_workers'"),
        ({"dynamics_model": {"ensemble": 1}}, "Did you mean 'ensemble_size'"),
        ({"model": {"fcnet_hidden": [1]}}, "Did you mean 'fcnet_hiddens'"),
        (
            {"dynamics_model": {"ensemble_size": 0}},
            r"\['ensemble_size'\] must be a whole number.*is 0",
        ),
        ({"dynamics_model": {"custom_model": dict}}, "custom_model is called with"),
        ({"dynamics_model": 5}, "must be a dict"),
        ({"model": {"fcnet_hiddens": 64}}, "list of layer widths"),
        ({"model": {"use_lstm": "yes"}}, "True or False"),
        ({"model": {"custom_model": "mine"}}, "must be a torch.nn.Module class"),
        ({"lr": "1e-3"}, "lr must be a number above 0, but is '1e-3'"),
        ({"entropy_coeff_schedule": [0, 0.1]}, r"list of \[steps, value\] pairs"),
        ({"gamma_schedule": [[0, 1.5]]}, "gamma_schedule must be .* from 0 to 1"),
        ({"entropy_coeff_schedule": [[9, 0.1], [5, 0.2]]}, r"rising steps.*\[9, 0.1\], \[5"),
        ({"use_gae": "yes"}, "use_gae must be True or False"),
        ({"reset_start_share": 2}, "reset_start_share must be a number of at least 0"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"num_tasks": 2.5}, "num_tasks must be a whole number"),
        ({"framework": "tf2"}, "must be 'torch'"),
        ({"max_real_steps": 0}, "Give initial_data"),
        ({"evaluation_duration_unit": "timesteps"}, "must be 'episodes'"),
        ({"multiagent": {"policies": {"a", "b"}}}, "single agent"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(settings, message):
    with pytest.raises(InputError, match=message):
        MBMPO(config={"env": "Pendulum-v1", **settings})


def test_misspelt_arguments_and_attributes_are_refused():
    with pytest.raises(InputError, match="Did you mean 'num_maml_steps'"):
        MBMPOConfig().training(num_maml_step=3)
    config = MBMPOConfig()
    config.innner_lr = 0.1
    with pytest.raises(InputError, match="Did you mean 'inner_lr'"):
        config.validate()


def test_whatever_has_no_effect_is_named():
    config = MBMPOConfig().env_runners(
        observation_filter="MeanStdFilter", compress_observations=True
    )
    config.training(model={"use_attention": True, "max_seq_len": 9}, custom_vector_env=print)
    config.evaluation(evaluation_config={"lr": 1, "explore": True}).offline_data(output="/x")
    assert set(without_effect(config)) == {
        "observation_filter",
        "compress_observations",
        "model['use_attention']",
        "model['max_seq_len']",
        "custom_vector_env",
        "evaluation_config['lr']",
        "output",
    }


def test_search_spaces_pass_through_the_fluent_calls():
    config = MBMPOConfig().training(
        lr=tune.grid_search([1, 2]), model={"max_seq_len": tune.choice([2])}
    )
    assert config.to_dict()["lr"] == {"grid_search": [1, 2]}


def test_imagination_that_would_not_fit_in_memory_is_refused():
    spaces = {"observation_space": Box(-1, 1, (400,)), "action_space": Box(-1, 1, (20,))}
    Trainer(num_tasks=100, **spaces)
    with pytest.raises(InputError, match=r"100,000 tasks.*limit is 8 GiB"):
        Trainer(num_tasks=100_000, rollouts_per_task=24, **spaces)
    with pytest.raises(InputError, match="The networks"):
        Trainer(dynamics_model={"ensemble_size": 10, "fcnet_hiddens": [4096, 4096]}, **spaces)


def test_a_request_shrinks_to_what_fits_on_each_node():
    config = PPOConfig().env_runners(num_env_runners=10, num_cpus_per_env_runner=2)
    config.learners(num_gpus_per_learner=1)
    changes = shrunk(config, [{"CPU": 4}, {"CPU": 3}, {"CPU": 1}], in_trial=True)
    assert changes == {"num_env_runners": 2, "num_gpus_per_learner": 0}
    assert shrunk(config, [{"CPU": 21, "GPU": 1}], in_trial=True) == {}


def test_an_entropy_schedule_takes_the_place_of_the_constant():
    config = MBMPOConfig().training(entropy_coeff_schedule=[[100, 0.3], [300, 0.1]])
    assert without_effect(config) == {}
    values = [settings_of(config).meta.at(steps).entropy_coeff for steps in (0, 200, 900)]
    assert values == pytest.approx([0.3, 0.2, 0.1])
    assert list(without_effect(config.training(entropy_coeff=0.5))) == ["entropy_coeff"]
