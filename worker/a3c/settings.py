"""What a run can be told, and how defaults, presets, files and flags combine."""

import contextlib
import difflib
import math
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tomli_w
from msgspec import Meta

from hogwild.worker import job

OPTIMIZERS = ("SGD", "RMSprop", "Adam", "AdamW", "Adagrad", "SparseAdam")
TRANSPORTS = ("auto", "wire", "shm", "direct", "journaled")
UNBOUNDED_FROM = 1e6
NEVER_A_BOUND = 1e30
_WORKERS, _FEWEST_SHARED_ENVS = 2, 4
# A run that was stored without these settings must go on in the world that it was trained in.
_IF_NOT_STORED = {"unbounded_from": NEVER_A_BOUND, "registered_options": False}


class UsageError(ValueError):
    """The run cannot work as it was described, so trying again would not help."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is a TOML key, a keyword of `hogwild.a3c.train` and, with dashes, a flag."""

    env: Annotated[str, Meta(description="a Gymnasium id, module:Env-v0, module:factory or file.py:factory")]
    env_args: Annotated[dict[str, Any], Meta(description="an argument for the environment")] = {}
    registered_options: Annotated[bool, Meta(description="keep the options that an Atari id registers")] = True
    unbounded_from: Annotated[float, Meta(gt=1, description="an action bound this large means none")] = UNBOUNDED_FROM
    workers: Annotated[int, Meta(ge=1, description="worker processes on this host")] = _WORKERS
    envs: Annotated[int, Meta(ge=1, description="environments in each worker")] = 32
    seed: Annotated[int, Meta(ge=0, description="each worker derives a seed of its own from this")] = 0
    steps: Annotated[int, Meta(ge=1, description="stop after this many steps by all workers")] = 1_000_000
    target_return: Annotated[float, Meta(description="stop at this mean of 100 episodes")] | None = None

    network: Annotated[str, Meta(description="your own network, as module:Name or file.py:Name")] | None = None
    hidden: Annotated[int, Meta(ge=1, description="width of the hidden layers and the LSTM")] = 64
    activation: Annotated[str, Meta(description="tanh or relu, in the layers that read vectors")] = "tanh"
    lstm: Annotated[bool, Meta(description="put an LSTM after the network")] = False
    normalize_observations: Annotated[bool, Meta(description="standardise each observed value")] = True
    normalize_rewards: Annotated[bool, Meta(description="divide rewards by the spread of returns")] = True
    normalize_advantages: Annotated[bool, Meta(description="standardise each rollout's advantages")] = True
    clip_rewards: Annotated[bool, Meta(description="learn from rewards clipped to [-1, 1]")] = False

    rollout: Annotated[int, Meta(ge=1, description="steps in each environment between updates")] = 8
    gamma: Annotated[float, Meta(ge=0, le=1, description="discount")] = 0.99
    gae_lambda: Annotated[float, Meta(ge=0, le=1, description="GAE's lambda; 1 gives n-step returns")] = 0.95
    entropy_weight: Annotated[float, Meta(ge=0, description="weight of the entropy bonus")] = 0.001
    entropy_half_life: Annotated[int, Meta(ge=0, description="steps in which that weight halves; 0 for never")] = 0
    value_weight: Annotated[float, Meta(ge=0, description="weight of the value loss")] = 0.5

    optimizer: Annotated[str, Meta(description=", ".join(OPTIMIZERS))] = "Adam"
    optimizer_args: Annotated[dict[str, Any], Meta(description="an argument for the optimizer")] = {}
    lr: Annotated[float, Meta(gt=0, description="learning rate")] = 2e-3
    anneal: Annotated[bool, Meta(description="lower the rate linearly to 0 over the step budget")] = True
    clip_norm: Annotated[float, Meta(ge=0, description="largest norm of a gradient; 0 for no limit")] = 0.5

    name: Annotated[str, Meta(description="the model's name on the server; HOGWILD_NAME also sets it")] = "default"
    transport: Annotated[str, Meta(description=", ".join(TRANSPORTS))] = "auto"
    staleness: Annotated[str, Meta(description="plain, auto, scale, drop:N or bound:N")] | None = None
    timeout: Annotated[float, Meta(gt=0, description="seconds to wait for an unreachable server")] = 60.0


_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
_CHOICES = {"optimizer": OPTIMIZERS, "transport": TRANSPORTS, "activation": ("tanh", "relu")}
_TEXT_ARGUMENTS = ("compress",)
_NUMBER_WITH_UNDERSCORES = re.compile(r"[-+]?\d+(_\d+)+(\.\d*)?")


def resolve(given: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> Settings:
    """Lay `given` over the settings `saved` by the run being resumed, or else over the preset."""
    given = checked(given)
    env = given.get("env") or (saved or {}).get("env")
    if not env:
        raise UsageError("no environment was named: pass one, as in --env CartPole-v1")
    if saved and saved.get("env") != env:
        raise UsageError(f"that folder holds a run on {saved.get('env')}, not {env}: choose another --dir")
    sharing = _WORKERS if "envs" in given else given.get("workers", _WORKERS)
    base = _IF_NOT_STORED | dict(saved) if saved else preset(env, sharing)
    if "steps" in given:  # whoever asks for a number of steps expects them all
        base.pop("target_return", None)
    if given.get("optimizer") not in (None, base.get("optimizer", "Adam")):
        base.pop("optimizer_args", None)
    return Settings(**overlay({"name": job.default_name()} | base, given))


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`base` updated by `top`. Tables of arguments are merged key by key."""
    tables = {key: base[key] | top[key] for key in ("env_args", "optimizer_args") if key in base and key in top}
    return {**base, **top, **tables}


def preset(env: str, workers: int = _WORKERS) -> dict[str, Any]:
    presets = tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))
    family = overlay(presets["every"], presets["atari"] if looks_like_atari(env) else {})
    values = overlay(family, presets.get(env, {}))
    if in_all := values.pop("envs_in_all", None):
        usual = in_all // _WORKERS
        values["envs"] = min(max(in_all // workers, _FEWEST_SHARED_ENVS), usual)
        # Adam's steps do not shrink with the batch, and smaller batches make more of them.
        values["lr"] *= math.sqrt(values["envs"] / usual)
    return checked(values)


def looks_like_atari(env: str) -> bool:
    return re.search(r"(^|:)ALE/|NoFrameskip-v\d$", env) is not None


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` in their settings' types. Keys may have dashes, and numbers may be text."""
    result = {}
    for spelling, value in values.items():
        key = spelling.replace("-", "_")
        if key not in _TYPES:
            raise UsageError(f"unknown setting {spelling!r}{suggestion(key.lower(), list(_TYPES))}")
        result[key] = _converted(key, value)
    return result


def suggestion(word: str, known: list[str]) -> str:
    usual_names = {"learning_rate": "lr", "n_steps": "rollout", "discount": "gamma", "ent_coef": "entropy_weight"}
    close = difflib.get_close_matches(usual_names.get(word, word), known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _converted(key: str, value: Any) -> Any:
    if key in _CHOICES:
        by_lower_case = {choice.lower(): choice for choice in _CHOICES[key]}
        if str(value).lower() not in by_lower_case:
            raise UsageError(f"{key} = {value!r}: expected one of {', '.join(_CHOICES[key])}")
        return by_lower_case[value.lower()]
    try:
        plain = msgspec.to_builtins(value, enc_hook=_from_numpy)
        if isinstance(plain, str) and key != "name":
            plain = plain.strip()
            if _NUMBER_WITH_UNDERSCORES.fullmatch(plain):
                plain = plain.replace("_", "")
        result = msgspec.convert(plain, _TYPES[key], strict=False)
        if key == "optimizer_args":
            result = {name: _unquoted(name, each) for name, each in result.items()}
        if isinstance(result, dict):
            tomli_w.dumps(result)  # it must be possible to save them
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"{key} = {value!r}: {str(error).replace('`', '')}") from None
    if isinstance(result, float) and not math.isfinite(result):
        raise UsageError(f"{key} = {value!r}: expected a finite number")
    return result


def _unquoted(name: str, value: Any) -> Any:
    """An optimizer would fail on a quoted number without naming it, and would take "false" for true."""
    if isinstance(value, list | tuple):
        return [_unquoted(name, each) for each in value]
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        return float(value) if not value.strip().isdecimal() else int(value)
    if value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if name in _TEXT_ARGUMENTS:
        return value
    raise UsageError(f"optimizer_args: {name} = {value!r}: expected a number, true or false, or a list of numbers")


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be saved as a setting")
    return value.tolist()


def read_file(path: Path) -> dict[str, Any]:
    try:
        return checked(tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def to_toml(settings: Settings) -> str:
    return tomli_w.dumps({k: v for k, v in msgspec.structs.asdict(settings).items() if v is not None})


def to_json(settings: Settings) -> str:
    return msgspec.json.encode(settings).decode()


def from_json(text: str) -> Settings:
    return msgspec.convert(_IF_NOT_STORED | msgspec.json.decode(text), Settings)
