"""Publishes as a sharded trainer does, with threads for ranks, and so without PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from pulse_rl import _core

CHANNELS = 3
PATIENCE_SECONDS = 120


class Collective:
    size = 2

    def __init__(self, rank, up, down):
        self.rank, self._up, self._down = rank, up, down

    def gather(self, channel, message):
        if self.rank == 0:
            return [message, self._up[channel].get(timeout=PATIENCE_SECONDS)]
        self._up[channel].put(message)
        return []

    def broadcast(self, channel, message):
        if self.rank == 1:
            return self._down[channel].get(timeout=PATIENCE_SECONDS)
        self._down[channel].put(message)
        return message


def publish_from_two_ranks(stream, key, versions, anchor_at, bases=(None, None), aliases=None):
    """Rank 0 holds the first row of each tensor, and rank 1 the rest."""
    queues = [[SimpleQueue() for _ in range(CHANNELS)] for _ in ("up", "down")]
    tied = {"tied": "bf16"} if aliases is None else aliases

    def publish(rank):
        publisher = _publisher(stream, key, Collective(rank, *queues), bases[rank])
        cancel = _core.Cancel()
        for step, tensors in enumerate(versions):
            pieces = []
            for name, (dtype, shape, data) in tensors.items():
                cut = len(data) // shape[0]
                begin, end = (cut, len(data)) if rank else (0, cut)
                own = np.frombuffer(data[begin:end], np.uint8)
                pieces.append((((name, dtype, shape), begin, end), begin, len(own), own, None))
            version = _core.VersionOptions(step, {}, step == anchor_at, False, False)
            draft = publisher.begin(version, [shard for shard, *_ in pieces], cancel)
            draft.add(pieces)
            draft.finish(tied, {"config.json": b"{}\n"}, "model")
            publisher.flush(cancel)
        publisher.close(cancel)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(publish, range(2)))


def _publisher(stream, key, collective, base):
    return _core.Publisher(
        _core.Stream(str(stream)),
        codec="context",
        sha256=False,
        key=key,
        anchor_every=100,
        retention=None,
        collect_garbage=False,
        state=None,
        spool=None,
        skip_in_outage=False,
        takeover=False,
        single_writer=False,
        max_pending=2,
        skip_when_behind=False,
        collective=collective,
        mirror_on_gpu=False,
        threads=1,
        base=base,
        metrics="",
    )
