"""Sites that meet in a store, each on a thread of this process."""

from concurrent.futures import ThreadPoolExecutor

import pulse_rl

from .training import Replica


def make_keys(folder, count):
    keys = [folder / f"site-{number}.key" for number in range(count)]
    for key in keys:
        pulse_rl.keygen(key)
    return keys


def on_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


class Sites:
    def __init__(self, folder, count=3):
        self.folder, self.store, self.keys = folder, folder / "store", make_keys(folder, count)

    def options(self, number):
        return {"store": self.store, "key": self.keys[number], "trust": self.folder}

    def new(self, number, model=None, **options):
        return Replica(number, model, **self.options(number) | options)

    def train_together(self, replicas, steps):
        """To the end of the block, and so with a flush."""

        def train(number):
            with replicas[number].loco:
                replicas[number].train(steps)

        on_threads(len(replicas), train)
        return replicas
