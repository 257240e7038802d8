"""Requests that need no worker: status, stop, checkpoint and delete."""

import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from hogwild.protocol import address as addresses
from hogwild.protocol.errors import CheckpointError, HogwildError, MismatchError
from hogwild.protocol.messages import Checkpoint, Delete, Group, Info, Message, Report, Status
from hogwild.worker import job
from hogwild.worker.client.connection import ask

Each = Callable[[Message], list[Info]]  # sends a request to every shard


def status(address: str, timeout: float = 5.0) -> dict[str, Any]:
    """Returns the status of one server, or of a set of shards as a whole."""
    endpoints = addresses.parse_list(address)
    shards = [ask(endpoint, Status(), timeout).info for endpoint in endpoints]
    whole: dict[str, Any] = {"servers": [], "models": {}}
    for endpoint, shard in zip(endpoints, shards, strict=True):
        versions = {name: model["version"] for name, model in shard["models"].items()}
        whole["servers"].append({"address": endpoint, **shard["server"], "versions": versions})
    # The first shard of each model has its metrics and counters.
    parts = sorted((item for shard in shards for item in shard["models"].items()), key=lambda item: item[1]["shard"])
    for name, part in parts:
        if (model := whole["models"].setdefault(name, part)) is not part:
            for key in ("parameters", "bytes"):
                model[key] += part[key]
            for table, figures in part["tables"].items():
                if table in model["tables"]:
                    _add_shard(model["tables"][table], figures, part["shard"])
            for key in ("rejected", "partial", "tables_behind"):
                model[key] = max(model[key], part[key])
    listed = {server["id"] for server in whole["servers"]}
    for model in whole["models"].values():
        model["missing_shards"] = [number for number, server in enumerate(model["shards"]) if server not in listed]
    return whole


def _add_shard(whole: dict[str, Any], part: dict[str, Any], shards_before: int) -> None:
    for key in ("rows", "bytes", "evictions", "waiting", "turned_away"):
        whole[key] += part[key]
    whole["drawn"] = min(whole["drawn"], part["drawn"])
    if part["unknown"] is not None:  # ids are spread evenly, so the mean will do
        before = part["unknown"] if whole["unknown"] is None else whole["unknown"]
        whole["unknown"] = (before * shards_before + part["unknown"]) / (shards_before + 1)


def stop(address: str, name: str | None = None, timeout: float = 5.0) -> None:
    for endpoint in addresses.parse_list(address):
        ask(endpoint, Report(model=name or job.default_name(), stop=True), timeout)


def save_together(
    first: Callable[[Message], Info], each: Each, shards: int, message: Checkpoint | Delete
) -> list[Info]:
    """Sends a request that saves. Its tag moves only if every shard has saved, and until then each keeps the last."""
    group = first(Group()).info["group"] if shards > 1 else 0

    def settle(is_whole: bool) -> None:
        if group and message.tag:
            with contextlib.suppress(HogwildError):  # a shard then only keeps more than it needs
                each(Group(group=group, is_whole=is_whole))

    try:
        replies = each(msgspec.structs.replace(message, group=group))
    except CheckpointError:
        settle(False)
        raise
    settle(all(reply.info.get("path") for reply in replies))
    return replies


def _save_in_turn(address: str, timeout: float, message: Checkpoint | Delete) -> list[Info]:
    endpoints = addresses.parse_list(address)
    return save_together(
        lambda request: ask(endpoints[0], request, timeout),
        lambda request: [ask(endpoint, request, timeout) for endpoint in endpoints],
        len(endpoints), message,
    )  # fmt: skip


def _check_every_shard_is_listed(name: str, model: dict[str, Any]) -> None:
    if missing := model["missing_shards"]:
        raise MismatchError(f"model {name!r} also has shard(s) {missing}: list every shard's address, with commas")


def checkpoint(address: str, timeout: float = 5.0, tag: str | None = None) -> list[str]:
    message = Checkpoint(tag=tag)
    for name, model in status(address, timeout)["models"].items() if tag else ():
        _check_every_shard_is_listed(name, model)
    return [reply.info["path"] for reply in _save_in_turn(address, timeout, message)]


def delete(
    address: str, name: str, timeout: float = 5.0, unless_started_by: str = "", tag: str | None = None
) -> int | None:
    """Returns the version that the model had, or None if nothing was deleted. With a `tag`, it is saved first."""
    model = status(address, timeout)["models"].get(name)
    if model is None:
        return None
    _check_every_shard_is_listed(name, model)
    message = Delete(model=name, unless_started_by=unless_started_by or None)
    _save_in_turn(address, timeout, msgspec.structs.replace(message, only_prepare=True, tag=tag))  # any may refuse
    versions = [ask(endpoint, message, timeout).info["version"] for endpoint in addresses.parse_list(address)]
    return next((version for version in versions if version is not None), None)
