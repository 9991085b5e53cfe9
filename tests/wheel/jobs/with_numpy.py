"""Usage: with_numpy.py STREAM. Publishes three signed versions, and follows them in memory."""

import sys

from numpy_weights import blank, raw, weights

import pulse_rl

stream = sys.argv[1]
served = blank(weights())
with pulse_rl.Publisher(stream, key="trainer.key") as publisher:
    subscriber = pulse_rl.Subscriber(stream, trust="trainer.key.pub")
    for step in range(3):
        publisher.publish(weights(step), step=step).wait()
        with subscriber.stage() as update:
            update.apply_to(served)
        assert raw(served) == raw(weights(step))
        print(f"step {step} arrived")
