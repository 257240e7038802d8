"""Requests that need no worker: status, stop, checkpoint and delete."""

from typing import Any

from hogwild.protocol import address as addresses
from hogwild.protocol.errors import MismatchError
from hogwild.protocol.messages import Checkpoint, Delete, Report, Status
from hogwild.worker.client.connection import ask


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
                for key in ("rows", "bytes", "evictions", "waiting") if table in model["tables"] else ():
                    model["tables"][table][key] += figures[key]
                    model["tables"][table]["drawn"] = min(model["tables"][table]["drawn"], figures["drawn"])
            for key in ("rejected", "partial"):
                model[key] = max(model[key], part[key])
    listed = {server["id"] for server in whole["servers"]}
    for model in whole["models"].values():
        model["missing_shards"] = [number for number, server in enumerate(model["shards"]) if server not in listed]
    return whole


def stop(address: str, name: str = "default", timeout: float = 5.0) -> None:
    for endpoint in addresses.parse_list(address):
        ask(endpoint, Report(model=name, stop=True), timeout)


def checkpoint(address: str, timeout: float = 5.0, tag: str | None = None) -> list[str]:
    return [ask(endpoint, Checkpoint(tag=tag), timeout).info["path"] for endpoint in addresses.parse_list(address)]


def delete(address: str, name: str, timeout: float = 5.0, unless_started_by: str = "") -> int | None:
    """Returns the version that the model had, or None if nothing was deleted."""
    model = status(address, timeout)["models"].get(name)
    if model is None:
        return None
    if missing := model["missing_shards"]:
        raise MismatchError(f"model {name!r} also has shard(s) {missing}: list every shard's address, with commas")
    message = Delete(model=name, unless_started_by=unless_started_by or None)
    versions = [ask(endpoint, message, timeout).info["version"] for endpoint in addresses.parse_list(address)]
    return next((version for version in versions if version is not None), None)
