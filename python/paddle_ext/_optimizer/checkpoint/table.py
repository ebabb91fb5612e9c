"""The manifest's table of tensors, which ranks that hold different ones fill together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..arguments.groups import is_expert
from ..buffers.config import StateConfig
from ..distributed.placement import whole_box
from .entries import Entry
from .hyperparameters import Values


class _Claim(NamedTuple):
    """One part's word on one of its tensors."""

    position: int
    ranks: list[int]  # that hold it; an expert has fewer replicas than the rest
    record: dict[str, Any]
    shape: list[int]  # of its piece
    share: Any  # the box that it alone writes; None for a copy; _ANY where any holder will do


_ANY = "any"


def build(
    config: StateConfig, entries: Sequence[Entry], values: Values, *, is_divided: bool
) -> tuple[list[dict[str, Any]], dict[int, Entry]]:
    """Collective. The records, and this rank's entries by index into them.

    A name means one tensor if its pieces add up to one, or else one in each part. So it is with
    experts, which have the same name on every rank, and with the positions of parameters in
    pipeline stages. Such a record lists the `ranks` that it belongs to.
    """
    if not is_divided:
        return [entry.describe(values) for entry in entries], dict(enumerate(entries))
    rank = config.everyone.rank
    replicas = config.ranks.gather(rank)
    own = [
        _Claim(position, list(e.replicas or replicas), e.describe(values), list(e.shape), _share(e))
        for position, e in enumerate(entries)
    ]
    gathered = config.everyone.gather([claim for claim in own if claim.ranks[0] == rank])
    claims = sorted((_Claim(*c) for listed in gathered for c in listed), key=lambda c: c.position)

    by_key = defaultdict(list)
    for claim in claims:
        by_key[claim.record["name"] or claim.position].append(claim)
    shared = {key for key, same in by_key.items() if _is_one_tensor(same)}
    everywhere = sum(len(claim.ranks) for claim in claims) == len(shared) * config.everyone.size
    if entries[0].name is None and not (shared == by_key.keys() and everywhere):
        shared = set()  # a position then means nothing in another part

    records, placed, indices = list[dict[str, Any]](), {}, dict[Any, int]()
    for claim in claims:
        key = claim.record["name"] or claim.position
        is_shared = key in shared
        index = indices.setdefault(key if is_shared else (key, claim.ranks[0]), len(records))
        is_first = index == len(records)
        if is_first:
            private = {} if is_shared else {"shape": claim.shape, "ranks": claim.ranks}
            records.append({**claim.record, **private})
        if rank in claim.ranks:
            entry = entries[claim.position]
            if not is_shared:
                entry = entry.as_whole(is_copy=False)
            elif entry.region is None:
                entry = entry.as_whole(is_copy=not is_first)
            placed[index] = entry
    return records, placed


def _share(entry: Entry) -> Any:
    # A partitioned graph has a region for all that it cuts, and each rank writes its own buffers.
    is_common_buffer = entry.is_buffer and not is_expert(entry.tensor)
    if is_common_buffer or (entry.region is None and isinstance(entry.handle, str)):
        return _ANY
    if entry.region is not None and entry.region.is_copy:
        return None
    return entry.box or whole_box(entry.shape)


def _is_one_tensor(claims: Sequence[_Claim]) -> bool:
    kinds = {(tuple(claim.record["shape"]), claim.record["dtype"]) for claim in claims}
    boxes = [claim.share for claim in claims if claim.share not in (None, _ANY)]
    covered = sum(math.prod(end - start for start, end in box) for box in boxes)
    any_will_do = all(claim.share == _ANY for claim in claims)
    return len(kinds) == 1 and (any_will_do or covered == math.prod(claims[0].record["shape"]))
