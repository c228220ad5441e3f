"""Builds a user's env from whatever describes it, and adapts it for as long as we use it."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.legacy import current_env_path

SHARED_PREFIX = "rllib_mbmpo/"
CONFIG_NAME = re.compile(r"^(env_?)?(conf|config|configuration|cfg|ctx|context)$|_(config|cfg)$")
VAGUE_NAME = re.compile(r"^_|^.$|conf|cfg|param|setting|opt|args|spec|dict")
Env = gym.Env[Any, Any]
Creator = Callable[[Mapping[str, Any]], Env]


class PlainContext(dict[str, Any]):
    """`env_config` with the attributes that RLlib's EnvContext adds, without importing Ray."""

    worker_index = vector_index = num_workers = 0
    remote = recreated_worker = False


class SpacesOnly(Env):
    """Stands in for an env when the steps come from a log, or from the user's own loop."""

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space, self.action_space = observation_space, action_space


def find_creator(env: object) -> Creator:
    """Returns a function from `env_config` to a new env, which can be sent to other processes.

    Args:
        env: A name registered with Ray or Gymnasium, a dotted path, a class, a function or an env.
    """
    if isinstance(env, str):
        return _creator_of_name(current_env_path(env))
    if isinstance(env, EnvSpec):
        return partial(_make_registered, env)
    if isinstance(env, gym.Env) or (hasattr(env, "step") and not callable(env)):
        return partial(_reuse, env)  # What it is instead of an env is named when it is inspected.
    if callable(env):
        return partial(_construct, env)
    raise InputError(
        f"env={env!r} does not describe an env. Give a Gymnasium id such as 'Pendulum-v1', a name "
        "from register_env, a path such as 'my_module.MyEnv', a class or a function."
    )


def _creator_of_name(name: str) -> Creator:
    if creator := _registered_with_ray(name):
        return creator
    if spec := _spec_of(name):
        return partial(_make_registered, spec)
    if creator := _registered_with_ray(SHARED_PREFIX + name):
        return creator
    module, _, gym_id = name.rpartition(":")
    try:
        if module and not hasattr(pkgutil.resolve_name(module), gym_id.partition(".")[0]):
            if _spec_of(gym_id) or not re.fullmatch(r"[\w.]+", gym_id):
                return _creator_of_name(gym_id)
        if re.fullmatch(r"\w+([.:]\w+)+", name):
            return find_creator(pkgutil.resolve_name(name))
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot import the env {name!r}: {error}.") from None
    raise InputError(
        f"No env is registered as {name!r}.{suggestion(name, gym.registry)} Register it with "
        "Gymnasium or register_env, or give its path, such as 'my_module.MyEnv'."
    )


def _spec_of(name: str) -> EnvSpec | None:
    """Finds a Gymnasium id. Without a version it means the latest, as in `gym.make`."""
    versions = [s for s in gym.registry.values() if s.id == f"{name}-v{s.version}"]
    return gym.registry.get(name) or max(versions, key=lambda s: s.version or 0, default=None)


def _registered_with_ray(name: str) -> Creator | None:
    creator = ray_hooks.registered_env(name)
    if creator is None:
        return None
    return (
        partial(_call_registered, creator) if inspect.isfunction(creator) else find_creator(creator)
    )


def _call_registered(creator: Callable[..., Env], config: Mapping[str, Any]) -> Env:
    """Hands over the whole config, as RLlib does, unless its keys are the creator's parameters."""
    parameters = inspect.signature(creator).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    takes_any = kinds[:1] == [inspect.Parameter.VAR_POSITIONAL]
    takes_one = bool(config) and kinds[:1] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]
    if (takes_any or takes_one) and not parameters.keys() & config.keys():
        return creator(config)
    return _construct(creator, config)


def _reuse(env: Any, config: Mapping[str, Any]) -> Env:
    if config:
        raise InputError(f"env_config={dict(config)} cannot apply to an env that already exists.")
    return env


def _make_registered(spec: EnvSpec, config: Mapping[str, Any]) -> Env:
    factory: Any = spec.entry_point
    factory = (
        gym.envs.registration.load_env_creator(factory) if isinstance(factory, str) else factory
    )
    own = {"max_episode_steps", "disable_env_checker"}
    rest = {key: value for key, value in config.items() if key not in own}
    arguments = _arguments(factory, rest if own & set(config) else config, given=spec.kwargs)
    arguments |= {key: config[key] for key in own & set(config)}
    # Our own checks explain more than Gymnasium's passive ones, and cost less per step.
    return gym.make(spec, **{"disable_env_checker": True, **arguments})


def _construct(factory: Callable[..., Env], config: Mapping[str, Any]) -> Env:
    arguments = _arguments(factory, config, given={})
    parameters = inspect.signature(factory).parameters.values()
    positional = [
        arguments.pop(p.name)
        for p in parameters
        if p.kind is p.POSITIONAL_ONLY and p.name in arguments
    ]
    try:
        return factory(*positional, **arguments)
    except (AssertionError, AttributeError) as error:
        if arguments.get("env", True) is not None:
            raise
        raise InputError(
            f"{_name(factory)} needs an env to wrap ({error}). Name one, as in "
            "env_config={'env': 'Pendulum-v1'}, or give a function that builds both."
        ) from error


def _arguments(
    factory: Callable[..., Env], config: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Decides what each of the factory's parameters gets, apart from those in `given`."""
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    arguments = {key: value for key, value in config.items() if key in named}
    unfilled = [p for name, p in named.items() if name not in config and name not in given]
    required = [p.name for p in unfilled if p.default is p.empty]
    if "env" in required:
        required.remove("env")
        arguments["env"] = None
    elif isinstance(arguments.get("env"), str) and isinstance(factory, type):
        if issubclass(factory, gym.Wrapper):
            arguments["env"] = find_creator(arguments["env"])({})

    takers = [p.name for p in unfilled if CONFIG_NAME.search(p.name)]
    if len(named) == len(required) == 1 and _means_config(named[required[0]], factory):
        takers.append(required[0])
    if takers:
        arguments[takers[0]] = config
    elif any(p.kind is p.VAR_KEYWORD for p in parameters):
        arguments = {**config, **arguments}
    elif unknown := [key for key in config if key not in named]:
        raise InputError(
            f"env_config has {unknown[0]!r}, which {_name(factory)} does not take."
            f"{suggestion(unknown[0], named)} It takes: {', '.join(named) or 'no arguments'}."
        )
    if missing := [name for name in required if name not in arguments]:
        raise InputError(f"{_name(factory)} needs {missing[0]!r}. Give it in env_config.")
    return arguments


def _means_config(only: inspect.Parameter, factory: object) -> bool:
    """Tells RLlib's one-argument form from a class that needs one value, such as a mass."""
    is_annotated = re.search(r"dict|mapping|context", str(only.annotation), re.IGNORECASE)
    return bool(not isinstance(factory, type) or is_annotated or VAGUE_NAME.search(only.name))


def _name(factory: object) -> str:
    return getattr(factory, "__name__", repr(factory))


def layers(env: Env) -> Iterator[Env]:
    """Yields `env` and everything that it wraps, outermost first."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def name_of(value: object) -> str:
    """Returns the dotted name of a class or function, or says of which class an object is."""
    if isinstance(value, EnvSpec):
        return value.id
    is_named = hasattr(value, "__qualname__")
    named: Any = value if is_named else type(value)
    path = f"{named.__module__}.{named.__qualname__}"
    return path if is_named else f"<{path} object>"


@contextmanager
def adapted(env: Env, horizon: int | None) -> Iterator[None]:
    """Moves the time limit to `horizon`, and lets 2023 wrappers read the inner env's attributes."""
    with ExitStack() as undo:
        for layer in layers(env):
            kind: type = type(layer)
            if horizon is not None and isinstance(layer, TimeLimit):
                undo.callback(setattr, layer, "_max_episode_steps", layer._max_episode_steps)
                layer._max_episode_steps = horizon
            is_users = isinstance(layer, gym.Wrapper) and not kind.__module__.startswith(
                "gymnasium."
            )
            if is_users and not hasattr(kind, "__getattr__"):
                undo.callback(setattr, layer, "__class__", kind)
                layer.__class__ = _forwarding(kind)
        yield


@cache
def _forwarding(kind: type) -> type:
    """Returns a subclass that forwards attributes, as every wrapper did before Gymnasium 1.0."""

    def from_inner(wrapper: gym.Wrapper[Any, Any, Any, Any], name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return wrapper.env.get_wrapper_attr(name)

    def set_wrapper_attr(wrapper: Any, name: str, value: Any, **options: Any) -> Any:
        """Gymnasium's would find the name on the wrapper, and so never reach the inner env."""
        forwarding, wrapper.__class__ = type(wrapper), kind
        try:
            return wrapper.set_wrapper_attr(name, value, **options)
        finally:
            wrapper.__class__ = forwarding

    methods = {"__getattr__": from_inner, "set_wrapper_attr": set_wrapper_attr}
    return type(kind.__name__, (kind,), methods)
