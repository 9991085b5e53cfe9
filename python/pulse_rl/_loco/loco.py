"""PULSELoCo: several trainers average their progress every few steps, over slow links."""

import sys
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._loco.settings import (
    Mode,
    Settings,
    choose_meeting,
    choose_settings,
    seconds,
    usual_mode,
    whole_number,
)
from pulse_rl._options import Trust
from pulse_rl._records import LoCoRound, PathLike

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.utils.hooks import RemovableHandle


class LoCo:
    """Inside its block, every `sync_every`-th `optimizer.step()` ends with a round, which leaves
    the trained parameters bit-identical on every replica. It holds 12 more bytes a weight.

    With `store`, this job is one *site*, and meets the others only there. Sites may join, lag and
    die. Without it, the replicas are ranks of `group`, and all take part in each round. Either
    way, every rank of `group` makes it and enters it. A replica with a NaN or a huge move is left
    out of the round, and starts again from the shared weights with a new optimizer state.

    Args:
        model: Its parameters that require a gradient are averaged. They are FP32 or BF16, on any
            device, and may be sharded by FSDP2. Buffers are left alone.
        optimizer: Its state stays local. Of several, give the one that steps last.
        sync_every: The optimizer steps in a round.
        store: A folder or s3://bucket/prefix that holds this run and nothing else.
        key: This site's own file from `pulse keygen`.
        trust: The sites' public keys, as a folder of .pub files, or files. It is read again at
            each round.
        quorum: The fewest sites with which a round ends; 1 by default.
        deadline: The seconds that a site waits for the others once it has sent; 60 by default.
        overlap: The steps of the next round that run during the exchange, up to `sync_every`.
        group: By default, all ranks. With a store they are this site, under DDP or FSDP2. Without
            one, those that hold the same shard average with each other.
        mode: "unbiased" rounds each move at random, and is the default with a store. "tuned" saves
            small moves up, and is the default without. "paper" is the paper's exact algorithm,
            and "dense" is DiLoCo.
        gain: The tuned mode sends an entry only if this many times it would change a BF16 weight.
        value_bits: The significant bits of a sent value, from 1 to 24.
        floor: The minimum size of a sent value, in root mean squares of the round's local move.
            It and `value_bits` belong to the first two modes, which have a default for each.
        outer_lr, outer_momentum: Of the Nesterov step that all replicas take.
        timeout: The seconds to wait for another rank, such as the slowest at a round. With a
            store, to wait for a quorum or through an outage.
        state_on_gpu: Whether the 12 bytes a weight, and so a round's arithmetic, are on the model's
            GPU. By default they are if they take at most a quarter of its free memory.
        threads: For the kernels; 0 is the usable cores, up to 16. No result depends on it.
    """

    def __init__(
        self,
        model: "torch.nn.Module",
        optimizer: "torch.optim.Optimizer",
        *,
        sync_every: int = 8,
        store: PathLike | None = None,
        key: PathLike | None = None,
        trust: Trust = None,
        quorum: int | None = None,
        deadline: float | None = None,
        overlap: int | None = None,
        group: "ProcessGroup | None" = None,
        mode: Mode | None = None,
        gain: float | None = None,
        value_bits: int | None = None,
        floor: float | None = None,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        timeout: float = 1800.0,
        state_on_gpu: bool | None = None,
        threads: int = 0,
    ) -> None:
        from pulse_rl._loco.group_rounds import GroupRounds
        from pulse_rl._loco.parameters import meshes_of
        from pulse_rl._loco.peers import Peers
        from pulse_rl._loco.rounds import Rounds, Trainer
        from pulse_rl._loco.store_rounds import StoreRounds

        def settings() -> Settings:
            usual = usual_mode(store is not None)
            return choose_settings(
                usual if mode is None else mode,
                sync_every,
                gain,
                value_bits,
                floor,
                outer_lr,
                outer_momentum,
            )

        timeout = seconds("timeout", timeout)
        meeting = choose_meeting(store, key, trust, quorum, deadline, overlap)
        # Accelerate's wrapper takes no hooks.
        self._optimizer = getattr(optimizer, "optimizer", optimizer)
        threads = whole_number("threads", threads, 0, 1024)
        trainer = Trainer(model, self._optimizer, threads, state_on_gpu)
        self._hooks: list[RemovableHandle] = []
        self._has_failed = False
        meshes = meshes_of(model)
        self._peers = Peers(group, meshes if meeting is None else [], timeout)
        self._peers.connect()
        self._rounds: Rounds
        try:
            if meeting is None:
                self._rounds = GroupRounds(self._peers, trainer, settings)
            else:
                self._rounds = StoreRounds(self._peers, trainer, settings, meeting, group, timeout)
        except BaseException:
            self._peers.disconnect()
            raise

    @property
    def replicas(self) -> int:
        """With a store, the sites whose moves the last round merged."""
        return self._rounds.replicas

    @property
    def rounds(self) -> int:
        """The rounds finished, including those of a loaded state or before this site joined."""
        return self._rounds.done

    @property
    def local_steps(self) -> int:
        """The optimizer steps since the last round. At 0, the model holds the shared weights."""
        return self._rounds.local_steps

    @property
    def last_round(self) -> LoCoRound | None:
        """None until this object has finished a round."""
        return self._rounds.last_round

    def __enter__(self) -> "LoCo":
        if self._hooks:
            raise InvalidArgumentError("this LoCo's block has already been entered")
        self._peers.connect()
        try:
            self._rounds.start()
        except BaseException:
            self._rounds.disconnect()
            raise
        self._has_failed = False
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Calls `flush`, unless the block ends in an exception or the last round failed."""
        try:
            if kind is None and not self._has_failed:
                self.flush()
                self._rounds.finish_uploads()
        except BaseException as error:
            kind = type(error)
            raise
        finally:
            while self._hooks:
                self._hooks.pop().remove()
            if kind is not None and not issubclass(kind, Exception):
                self._peers.abort()  # Ctrl-C may have come in the middle of a round.
            self._rounds.disconnect()
            self._rounds.remember_weights()

    def sync(self) -> None:
        """Ends the round now, if any rank has taken a step in it. Every rank must call it."""
        self._in_block("sync", self._rounds.sync)

    def flush(self) -> None:
        """Ends the round, and then sends what the error buffers hold back, in one more.

        It is for the end of training: a site that has flushed is no longer waited for. Every rank
        must call it.
        """
        self._in_block("flush", self._rounds.flush)

    def state_dict(self) -> dict[str, Any]:
        """This rank's own state, at any step. Save it with this rank's model and optimizer.

        Like an optimizer's, it holds views: save or copy it before the next step.
        """
        return self._rounds.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it outside the block. A state that is refused changes nothing."""
        if self._hooks:
            raise InvalidArgumentError("load LoCo's state before entering its block")
        self._rounds.load_state_dict(state)

    def _in_block(self, name: str, action: Callable[[], None]) -> None:
        if not self._hooks:
            raise InvalidArgumentError(f"{name}() works only inside LoCo's block")
        self._has_failed = True
        action()
        self._has_failed = False

    def _before_step(self, *_: object) -> None:
        self._in_block("step", self._rounds.release_weights)

    def _after_step(self, optimizer: object, *_: object) -> None:
        if not _is_nested(sys._getframe(1), optimizer):
            self._in_block("step", self._rounds.count_step)


def _is_nested(hook_caller: FrameType, optimizer: object) -> bool:
    """Whether this is a subclass's `super().step()`, for which PyTorch runs the hooks again.

    A count of open steps would go wrong for good once a step had raised.
    """
    return any(
        frame.f_code is hook_caller.f_code and frame.f_locals.get("self") is optimizer
        for frame, _ in traceback.walk_stack(hook_caller.f_back)
    )
