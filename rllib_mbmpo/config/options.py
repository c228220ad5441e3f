"""Converts between `Settings` and options: the dict of a config, a file or `Trainer`'s keywords."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from rllib_mbmpo import legacy
from rllib_mbmpo.config.declaring import Declaration, declarations
from rllib_mbmpo.config.settings import EVALUATION_KEYS, SCHEDULED, ClusterSettings, Settings
from rllib_mbmpo.config.sources import sources_of
from rllib_mbmpo.errors import InputError, suggestion, warn

_GROUPS: dict[str, Any] = {f.name: f for f in fields(Settings) if "help" not in f.metadata}
_KINDS: dict[str, type] = {name: group.default_factory for name, group in _GROUPS.items()}
_KEYS = {name: group.metadata["key"] for name, group in _GROUPS.items() if group.metadata}

FLAT: dict[str, Declaration] = declarations(Settings) | {
    key: declared
    for name, kind in _KINDS.items()
    if name not in _KEYS
    for key, declared in declarations(kind).items()
}
NESTED = {key: declarations(_KINDS[name]) for name, key in _KEYS.items()}
BUILT_IN_KEYS = ("fcnet_hiddens", "fcnet_activation")
LSTM_KEYS = ("lstm_cell_size", "max_seq_len", "lstm_use_prev_action", "lstm_use_prev_reward")


def parse(options: Mapping[str, Any]) -> Settings:
    """Checks each declared setting in `options`. Other keys are the caller's to judge."""

    def values(kind: type, given: Mapping[str, Any], label: str = "{}") -> dict[str, Any]:
        return {
            key: declared.checked(given[key], label.format(key))
            for key, declared in declarations(kind).items()
            if key in given
        }

    for name in SCHEDULED:  # RLlib takes a schedule under the plain name too.
        if isinstance(options.get(name), list | tuple):
            if options.get(f"{name}_schedule") is not None:
                raise InputError(f"{name} and {name}_schedule are both schedules. Give one.")
            options = {**options, name: FLAT[name].default, f"{name}_schedule": options[name]}
    groups = {}
    for name, kind in _KINDS.items():
        if key := _KEYS.get(name):
            groups[name] = kind(**values(kind, options.get(key, {}), key + "[{!r}]"))
        else:
            groups[name] = kind(**values(kind, options))
    settings = Settings(**values(Settings, options), **groups)
    _check_together(settings)
    if settings.initial_data is not None:
        sources_of(settings.initial_data)
    return settings


def _check_together(settings: Settings) -> None:
    if settings.max_real_steps == 0 and settings.evaluation_interval:
        raise InputError(
            "Evaluation takes real steps, which max_real_steps=0 forbids. Set evaluation_interval "
            "to None, and use `rllib evaluate` afterwards."
        )
    if settings.is_fleet and settings.evaluates_elsewhere:
        raise InputError(
            "A fleet is evaluated on its own units. Take env out of evaluation_config."
        )
    if settings.journal and "://" in settings.journal:
        raise InputError(
            f"journal must be a folder, whose files can be appended to, not {settings.journal!r}."
        )
    for key, value in (settings.evaluation_config or {}).items():
        if key in EVALUATION_KEYS and key in FLAT:
            FLAT[key].checked(value, f"evaluation_config[{key!r}]")


def check_data_source(settings: Settings) -> None:
    """Refuses a new run that could never get any data."""
    if settings.max_real_steps == 0 and settings.initial_data is None:
        raise InputError("max_real_steps=0 leaves nothing to learn from. Give initial_data too.")


def as_options(settings: Settings) -> dict[str, Any]:
    """Converts `settings` to the dict that `parse` reads, with lists in place of tuples."""

    def listed(value: Any) -> Any:
        return [listed(item) for item in value] if isinstance(value, tuple) else value

    def values(group: Any) -> dict[str, Any]:
        kind: type = type(group)
        return {key: listed(getattr(group, key)) for key in declarations(kind)}

    options = values(settings)
    for name in _KINDS:
        group = values(getattr(settings, name))
        options |= {_KEYS[name]: group} if name in _KEYS else group
    return options


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `changes` to `base`. A partial dict is merged into the one that it changes."""
    options = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        options[key] = {**base[key], **value} if both and key != "units" else value
    return options


def labels(options: Mapping[str, Any]) -> list[str]:
    """Names the settings in `options` as messages do, such as `model['use_lstm']`."""
    nested = [
        f"{group}[{key!r}]"
        for group, declared in NESTED.items()
        for key in options.get(group) or {}
        if key in declared
    ]
    return [key for key in options if key in FLAT] + nested


def labelled(options: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the nested dicts of `options`, to keys such as `model['use_lstm']`."""
    nested = {f"{group}[{k!r}]": options[group][k] for group in NESTED for k in NESTED[group]}
    return {key: options[key] for key in FLAT} | nested


DECLARED: dict[str, Declaration] = labelled(FLAT | NESTED)
AUTOMATIC = [label for label, declared in DECLARED.items() if declared.is_automatic]


def with_labelled(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `changes`, which are given by label."""
    values = labelled(options) | dict(changes)
    nested = {group: {k: values[f"{group}[{k!r}]"] for k in NESTED[group]} for group in NESTED}
    return {key: values[key] for key in FLAT} | nested


def continuing(
    stored: Settings,
    built: Settings,
    own: Settings,
    given: Collection[str],
    traits: Collection[str],
) -> Settings:
    """Returns the settings of a restored run: `own`, but with the checkpoint's shapes and `traits`.

    Args:
        stored: The checkpoint's settings.
        built: The checkpoint's settings, with the network shapes that its run has chosen.
        own: The settings to go on with.
        given: The labels of the settings that the user has set. A network shape among them must match.
        traits: Labels further settings to keep.
    """
    theirs, real, ours = (labelled(as_options(each)) for each in (stored, built, own))
    shapes = [label for label, declared in DECLARED.items() if declared.shape]
    conflicts = [
        f"{label}={real[label]!r} (here {ours[label]!r})"
        for label in shapes
        if label in given and ours[label] is not None and (ours[label] or 0) != (real[label] or 0)
    ]
    if conflicts:
        raise InputError(f"The checkpoint's networks were built with {', '.join(conflicts)}.")
    kept = {*shapes, *AUTOMATIC, *traits} - ({*given} - ({*shapes} - {*AUTOMATIC}))
    return parse(with_labelled(as_options(own), {label: theirs[label] for label in kept}))


def with_seed(settings: Settings) -> Settings:
    """Draws a seed if the user gave none."""
    return settings if settings.seed is not None else replace(settings, seed=secrets.randbits(31))


def refuse_unknown(where: str, keys: Iterable[str], known: Collection[str]) -> None:
    """Names the first of `keys` that is not `known`, and the one that may have been meant."""
    for key in keys:
        if key not in known:
            hint = suggestion(key, [*known, *legacy.RENAMED_KEYS])
            raise InputError(f"{where} has no setting {key!r}.{hint}")


def overruled(settings: Settings) -> dict[str, str]:
    """Returns each changed setting that another one makes needless, with the reason."""
    reasons = {}
    if not settings.network.use_lstm:
        for key in LSTM_KEYS:
            if getattr(settings.network, key) != NESTED["model"][key].default:
                reasons[f"model[{key!r}]"] = "it needs use_lstm"
    for group, own in (("model", settings.network), ("dynamics_model", settings.dynamics)):
        for key in BUILT_IN_KEYS if own.custom_model else ():
            if getattr(own, key) != NESTED[group][key].default:
                reasons[f"{group}[{key!r}]"] = "custom_model takes its place"
    for name in SCHEDULED:
        is_changed = getattr(settings.meta, name) != FLAT[name].default
        if is_changed and getattr(settings.meta, f"{name}_schedule"):
            reasons[name] = f"{name}_schedule takes its place"
    only = f"only {', '.join(EVALUATION_KEYS)} can differ"
    extra = [key for key in settings.evaluation_config or {} if key not in EVALUATION_KEYS]
    return reasons | {f"evaluation_config[{key!r}]": only for key in extra}


def warn_without_effect(reasons: Mapping[str, str]) -> None:
    """Names all settings that have no effect in one warning."""
    if reasons:
        listed = "; ".join(f"{name} ({reason})" for name, reason in reasons.items())
        warn(f"These settings have no effect: {listed}.")


def read_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Reads a config's keys without RLlib, under today's names or those of 2023.

    Returns:
        The declared options, and the reason for each key that has no effect without Ray.
    """
    options = {legacy.RENAMED_KEYS.get(key, key): value for key, value in keywords.items()}
    legacy.check_framework(options.pop("framework", "torch"))
    if (size := options.pop("train_batch_size_per_learner", None)) is not None:
        options["train_batch_size"] = size
    known = {*FLAT, *NESTED, *legacy.REASONS, *legacy.RETIRED_KEYS, *legacy.RENAMED_KEYS.values()}
    refuse_unknown("Trainer", options, known)
    unused = [key for key in options if key not in FLAT and key not in NESTED]
    for key in options.keys() & {*NESTED, "env_config"}:
        if options[key] is None:
            del options[key]
        elif not isinstance(options[key], Mapping):
            raise InputError(f"{key} must be a dict, but is {options[key]!r}.")
        elif key in NESTED:
            options[key] = given = legacy.current_model(options[key])
            former = [k for k in given if f"{key}[{k!r}]" in legacy.REASONS]
            refuse_unknown(key, given, [*NESTED[key], *former])
            unused += [f"{key}[{k!r}]" for k in former]
    reasons = {name: legacy.REASONS.get(name, "Trainer has no use for it") for name in unused}
    for key, declared in declarations(ClusterSettings).items():
        if declared.checked(options.pop(key, declared.default)) != declared.default:
            reasons[key] = "Trainer works in this process; MBMPO uses Ray"
    return {key: value for key, value in options.items() if key not in reasons}, reasons
