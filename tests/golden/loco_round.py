"""Two replicas of a tiny model, whose steps give the same bits on every machine."""

from contextlib import suppress
from unittest import mock

import numpy as np
import torch

import pulse_rl
from golden.checkpoints import noise
from pulse_rl._loco.group_rounds import GroupRounds

MODES = ("tuned", "paper", "dense")
SYNC_EVERY = 2
SAVED_STEP = 5  # In the middle of the third round.
SHAPES = {"wide": ((10, 16), torch.float32), "narrow": ((70,), torch.bfloat16)}


def _values(name, like, scale):
    """Of 16 bits, times a power of two, so that no rounding is left to the library."""
    whole = noise(name, like.numel()).astype(np.int16).astype(np.float32)
    return torch.from_numpy(whole * scale / 2**15).reshape(like.shape).to(like.dtype)


class Replica:
    def __init__(self, rank, mode):
        self._rank = rank
        blanks = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in SHAPES.items()}
        self.model = torch.nn.ParameterDict({n: _values(n, t, 2**-5) for n, t in blanks.items()})
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.loco = pulse_rl.LoCo(
            self.model, self._optimizer, sync_every=SYNC_EVERY, mode=mode, timeout=60
        )

    def run(self, steps):
        """It leaves the block by an exception, so that nothing is flushed."""
        with suppress(InterruptedError), self.loco:
            for step in steps:
                for name, weight in self.model.items():
                    weight.grad = _values(f"{name} {self._rank} {step}", weight, 2**-13)
                self._optimizer.step()
            raise InterruptedError

    def digests(self):
        weights = pulse_rl.digest(self.model.state_dict())
        return {"weights": weights, **self.loco.state_dict()["digests"]}

    def finish_round(self, sending=None):
        """Returns this rank's own message. `sending` goes in its place, if it is given."""
        encode, made = GroupRounds._encode, []

        def encode_and_swap(rounds, *arguments):
            own = encode(rounds, *arguments)
            made.extend(part.tobytes() for part in own.parts)
            if sending is None:
                return own
            return own._replace(parts=[np.frombuffer(bytearray(sending), np.uint8)])

        with mock.patch.object(GroupRounds, "_encode", encode_and_swap):
            self.run([SAVED_STEP])
        (message,) = made
        return message


def save_states(rank, folder):
    """Returns the digests after the round that follows, in a run that was never broken."""
    digests = {}
    for mode in MODES:
        replica = Replica(rank, mode)
        replica.run(range(SAVED_STEP))
        state = {"model": replica.model.state_dict(), "loco": replica.loco.state_dict()}
        torch.save(state, folder / f"{mode}-{rank}.pt")
        (folder / f"{mode}-{rank}.message").write_bytes(replica.finish_round())
        digests[mode] = replica.digests()
    return digests


def resume(rank, folder, with_stored_messages):
    digests = {}
    for mode in MODES:
        replica, state = Replica(rank, mode), torch.load(folder / f"{mode}-{rank}.pt")
        replica.model.load_state_dict(state["model"])
        replica.loco.load_state_dict(state["loco"])
        message = (folder / f"{mode}-{rank}.message").read_bytes()
        replica.finish_round(message if with_stored_messages else None)
        digests[mode] = replica.digests()
    return digests
