"""A run's stream: publishing to it, and following it as a worker would."""

import threading
from contextlib import ExitStack, suppress

from pulse_rl import CancelledError, Publisher, Receipt, Subscriber, TimedOutError
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.train.settings import TrainSettings

_POLL_SECONDS = 0.5


class Streaming:
    """`stack` closes it."""

    def __init__(self, settings: TrainSettings, policy: Policy, stack: ExitStack) -> None:
        stream = settings.stream.publish
        assert stream is not None
        self._policy = policy
        self._receipt: Receipt | None = None
        self._skipped_step: int | None = None  # The newest, unless it was sent.
        self._publisher = stack.enter_context(
            Publisher(
                stream,
                key=settings.stream.key,
                **policy.publisher_options(),
                skip_in_outage=True,
            )
        )
        self.worker: Policy | None = None
        if settings.stream.sample_from_stream:
            self.worker = Policy(settings.run.model, settings.model, trainable=False)
            self._subscriber = stack.enter_context(Subscriber(stream, target=self.worker.stored))

    def publish(self, step: int, last: bool = False) -> Receipt | None:
        """None if an outage made it skip the step."""
        self._receipt = self._publisher.publish(self._policy.stored, step=step, last=last)
        self._skipped_step = step if self._receipt is None else None
        return self._receipt

    def finish(self) -> None:
        """Sees the newest weights into the stream, or raises once an outage has lasted too long."""
        if self._skipped_step is not None:
            self.publish(self._skipped_step, last=True)
        self._publisher.close()

    def update_worker(self, stopping: threading.Event) -> None:
        """Brings `worker`, if there is one, to the newest weights, however long that takes."""
        while self.worker is not None and not self._try_update(self.worker):
            if stopping.wait(_POLL_SECONDS):
                raise CancelledError("stopped while waiting for the store")

    def _try_update(self, worker: Policy) -> bool:
        if self._skipped_step is not None:
            self.publish(self._skipped_step)
        if self._receipt is None:
            return False
        with suppress(TimedOutError):
            version = self._receipt.wait(_POLL_SECONDS).version
            with self._subscriber.stage(version=version, timeout=_POLL_SECONDS) as update:
                update.apply_to(worker.stored)
            worker.refresh()
            return True
        return False
