"""Finds the checkpoint that a tag or a number names, in the folder of each shard."""

from collections.abc import Sequence

from hogwild.protocol.errors import CheckpointError
from hogwild.server.storage.catalog import Catalog, Record
from hogwild.server.storage.manifest import Tag


def tags_of(catalogs: Sequence[Catalog]) -> dict[Tag, list[Record]]:
    """The checkpoint in each folder that a tag names. That is its newest group which they all have."""
    holders, found = [catalog.holders() for catalog in catalogs], {}
    for tag in list(holders[0]):
        if common := set.intersection(*(set(each[tag]) for each in holders)):
            newest = {next(iter(each[tag])) for each in holders}
            group = 0 if newest == {0} else max(common)
            found[tag] = [each[tag][group] for each in holders]
    return found


def _absent(catalog: Catalog, which: object, tags: Sequence[Tag]) -> CheckpointError:
    numbers = (str(record.number) for record in reversed(catalog.records) if not record.is_set_aside)
    choices = ", ".join([*numbers, *sorted({repr(tag.name) for tag in tags})]) or "none"
    is_past = isinstance(which, int) and any(0 < which < record.number for record in catalog.records)
    advice = ". Newer saves replace those that have no tag" * is_past
    return CheckpointError(f"{catalog.directory} has no checkpoint {str(which)!r}; it has {choices}{advice}")


def numbered(catalog: Catalog, number: int) -> Record:
    for record in catalog.records:
        if record.number == number:
            return record
    raise _absent(catalog, number, list(catalog.holders()))


def tagged(catalogs: Sequence[Catalog], name: str, models: Sequence[str]) -> list[Record]:
    tags = tags_of(catalogs)
    named = [tag for tag in tags if tag.name == name]
    owners = [tag for tag in named if tag.model]
    if len(owners) > 1 and not any(tag.model in models for tag in owners):
        whose = ", ".join(f"{tag.model!r} (checkpoint {tags[tag][0].number})" for tag in owners)
        raise CheckpointError(f"several models have the tag {name!r}: {whose}. Choose one with --name, or by number")
    wanted = [tag for tag in named if len(owners) < 2 or tag.model in (None, *models)]
    found = tags[wanted[0]] if wanted else []  # the newest
    for place, catalog in enumerate(catalogs):
        for record in catalog.records:
            if record.label is None and record.number > (found[place].number if found else 0):
                raise CheckpointError(
                    f"checkpoint {record.path} is damaged, and may be the one with the tag {name!r}. Choose one by its"
                    " number, or remove that folder"
                )
    if not found:
        raise _absent(catalogs[0], name, list(tags))
    return found
