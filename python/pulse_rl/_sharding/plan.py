"""Chooses one sender for each part that several ranks hold."""

from collections.abc import Sequence
from typing import NamedTuple

from pulse_rl.errors import InvalidArgumentError


class Offer(NamedTuple):
    """A part that a rank could send."""

    name: str
    dtype: str
    shape: Sequence[int]
    begin: int
    end: int
    # Whether replicas may differ, as running statistics do. The lowest rank's is then the one.
    may_differ: bool
    sample: int | None  # A checksum of some bytes, by which replicas are told from namesakes.


def assign(offers: Sequence[Sequence[Offer]]) -> list[list[int]]:
    """For each rank, the positions of its offers that it sends. The load comes out about even."""
    holders: dict[tuple[str, int, int], list[tuple[int, int]]] = {}
    first_seen: dict[str, tuple[int, Offer]] = {}
    for rank, rank_offers in enumerate(offers):
        for position, offer in enumerate(rank_offers):
            other_rank, other = first_seen.setdefault(offer.name, (rank, offer))
            if (offer.dtype, offer.shape) != (other.dtype, other.shape):
                raise InvalidArgumentError(
                    f"{offer.name!r} is {other.dtype} {list(other.shape)} on rank {other_rank} "
                    f"and {offer.dtype} {list(offer.shape)} on rank {rank}"
                )
            holders.setdefault((offer.name, offer.begin, offer.end), []).append((rank, position))

    load = [0] * len(offers)
    chosen: list[list[int]] = [[] for _ in offers]
    # Parts with the fewest holders go first, and then the largest.
    for (name, begin, end), candidates in sorted(
        holders.items(), key=lambda item: (len(item[1]), item[0][1] - item[0][2], item[0][0])
    ):
        replicas = [offers[rank][position] for rank, position in candidates]
        if replicas[0].may_differ:
            rank, position = candidates[0]
        elif len({replica.sample for replica in replicas}) > 1:
            raise InvalidArgumentError(
                f"ranks {[rank for rank, _ in candidates]} hold different tensors named {name!r}; "
                "give each its name in the whole model, or make it a DTensor"
            )
        else:
            rank, position = min(candidates, key=lambda candidate: load[candidate[0]])
        load[rank] += end - begin
        chosen[rank].append(position)
    return chosen
