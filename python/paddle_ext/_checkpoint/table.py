"""The manifest's table of tensors, which ranks that hold different ones fill together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle_ext._optimizer.state import Recipe

from .entries import Entry


class _Claim(NamedTuple):
    """One part's word on one of its tensors."""

    record: dict[str, Any]
    shape: list[int]  # of its piece
    share: Any  # the box that it alone writes; None for a copy; _ANY where any holder will do


_ANY = "any"


class Table(NamedTuple):
    records: list[dict[str, Any]]
    placed: dict[int, Entry]  # this rank's entries, by index into `records`


def build(recipe: Recipe, entries: Sequence[Entry]) -> Table:
    """Collective. A name means one tensor if its pieces add up to one, or else one in each part.

    So it is with experts, which have the same name on every rank, and with the positions of
    parameters in pipeline stages. Such a record lists the `ranks` that it belongs to.
    """
    if recipe.part is None:
        return Table([entry.describe() for entry in entries], dict(enumerate(entries)))
    replicas = recipe.ranks.gather(recipe.everyone.rank)
    own = [_Claim(entry.describe(), list(entry.shape), _share(entry)) for entry in entries]
    gathered = recipe.everyone.gather([replicas, own] if recipe.ranks.rank == 0 else None)
    parts = [(ranks, [_Claim(*c) for c in claims]) for ranks, claims in filter(None, gathered)]

    by_key = defaultdict(list)
    for _, claims in parts:
        for position, claim in enumerate(claims):
            by_key[claim.record["name"] or position].append(claim)
    shared = {key for key, claims in by_key.items() if _is_one_tensor(claims)}
    alike = shared == by_key.keys() and all(len(claims) == len(shared) for _, claims in parts)
    if entries[0].name is None and not alike:
        shared = set()  # a position then means nothing in another part

    table, indices = Table([], {}), dict[Any, int]()
    for ranks, claims in parts:
        for position, claim in enumerate(claims):
            key = claim.record["name"] or position
            is_shared = key in shared
            index = indices.setdefault(key if is_shared else (key, ranks[0]), len(table.records))
            is_first = index == len(table.records)
            if is_first:
                private = {} if is_shared else {"shape": claim.shape, "ranks": ranks}
                table.records.append({**claim.record, **private})
            if ranks == replicas:
                entry = entries[position]
                if not is_shared:
                    entry = entry.as_whole(is_copy=False)
                elif entry.region is None:
                    entry = entry.as_whole(is_copy=not is_first)
                table.placed[index] = entry
    return table


def _share(entry: Entry) -> Any:
    # A partitioned graph has a region for all that it cuts, and each rank writes its own buffers.
    if entry.is_buffer or (entry.region is None and isinstance(entry.handle, str)):
        return _ANY
    if entry.region is not None and entry.region.is_copy:
        return None
    return entry.box or [(0, size) for size in entry.shape]


def _is_one_tensor(claims: Sequence[_Claim]) -> bool:
    kinds = {(tuple(claim.record["shape"]), claim.record["dtype"]) for claim in claims}
    boxes = [claim.share for claim in claims if claim.share not in (None, _ANY)]
    covered = sum(math.prod(end - start for start, end in box) for box in boxes)
    any_will_do = all(claim.share == _ANY for claim in claims)
    return len(kinds) == 1 and (any_will_do or covered == math.prod(claims[0].record["shape"]))
