"""A run's stream: publishing to it, and following it as a worker would."""

from contextlib import ExitStack

from pulse_rl import Publisher, Receipt, Subscriber
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.train.settings import TrainSettings


class Streaming:
    """`stack` closes it."""

    def __init__(self, settings: TrainSettings, policy: Policy, stack: ExitStack) -> None:
        stream = settings.stream.publish
        assert stream is not None
        self._policy = policy
        self._receipt: Receipt | None = None
        self._publisher = stack.enter_context(
            Publisher(
                stream,
                key=settings.stream.key,
                dtype=None if settings.model.weights == "fp32" else "auto",
                side_files=[policy.tokenizer, policy.processor_files],
            )
        )
        self.worker: Policy | None = None
        if settings.stream.sample_from_stream:
            self.worker = Policy(settings.run.model, settings.model, trainable=False)
            self._subscriber = stack.enter_context(Subscriber(stream, target=self.worker.stored))

    def publish(self, step: int) -> Receipt:
        receipt: Receipt = self._publisher.publish(self._policy.stored, step=step)
        self._receipt = receipt
        return receipt

    def update_worker(self) -> None:
        """Brings `worker`, if there is one, to the last version published."""
        if self.worker is None or self._receipt is None:
            return
        with self._subscriber.stage(version=self._receipt.wait().version) as update:
            update.apply_to(self.worker.stored)
        self.worker.refresh()
