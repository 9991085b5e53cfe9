"""A run whose roles all live in the test's process, and work only when the test lets them."""

import json
import time
from collections import defaultdict
from contextlib import ExitStack

import pulse_rl
from pulse_rl import _core
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.config import load_config
from pulse_rl._rl.roles.training.trainer import Trainer
from pulse_rl._rl.roles.validating.validator import Validator
from pulse_rl._rl.roles.verdicts import Scores, read_verdict
from pulse_rl._rl.roles.windows import WindowFeed
from pulse_rl._rl.roles.worker import Worker

SMALL_RUN = {
    "bucket": "bucket",
    "poll": 0.02,
    "keys.trainer": "trainers/trainer.key.pub",
    "keys.validators": "validators",
    "keys.workers": "workers",
    "model.device": "cpu",
    "sampling.prompts": 4,
    "sampling.rollouts": 4,
    "grpo.lr": 1e-3,
    "windows.groups": 4,
    "buffer.uses": 1,
}
ROLES = {"trainer": Trainer, "validator": Validator, "worker": Worker}


def wait_until(condition, between=lambda: None):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        if not between():
            time.sleep(0.01)
    return result


class Cluster:
    """A node's name starts with its role, as in "worker 2". `settings` has dotted keys."""

    def __init__(self, folder, model):
        self.folder = folder
        self.settings = SMALL_RUN | {"model.name": str(model)}
        self.events = defaultdict(list)
        self.nodes = {}
        self._stacks = {}
        for role in ROLES:
            (folder / f"{role}s").mkdir()
        self.key_file("trainer")
        self.key_file("validator")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(*self.nodes)

    def key_file(self, name, registered=True):
        """Makes it if there is none. The trainer knows only of a key that is `registered`."""
        file = self.folder / f"{name.split()[0]}s" / f"{name}.key"
        if not file.exists():
            public = pulse_rl.keygen(file)
            if not registered:
                public.unlink()
        return file

    def key(self, name):
        return _core.SigningKey.load(self.key_file(name))

    def public(self, name):
        return self.key(name).public_key()

    def config(self, changes=None):
        file, values = self.folder / "run.toml", self.settings | (changes or {})
        file.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
        return load_config(file)

    def start(self, *names, changes=None, **options):
        files = {name: self.key_file(name) for name in names}
        for name, file in files.items():
            with ExitStack() as stack:
                role, report = ROLES[name.split()[0]], self.events[name].append
                self.nodes[name] = role(self.config(changes), file, report, stack, **options)
                self._stacks[name] = stack.pop_all()
        return self.nodes[names[-1]]

    def stop(self, *names):
        for name in names:
            del self.nodes[name]
            self._stacks.pop(name).close()

    def run_until(self, condition, *names):
        """Gives turns to the named nodes, or to all."""
        nodes = [self.nodes[name] for name in names or self.nodes]
        return wait_until(condition, lambda: sum(node.work() for node in nodes))

    def run_windows(self, count, *names):
        """Returns the trainer's lines for that many more."""
        lines = self.events["trainer"]
        first = len(lines)
        self.run_until(lambda: len(lines) >= first + count, *names)
        return lines[first : first + count]

    def bucket(self):
        return Bucket(self.config().bucket, poll=0.02)

    def newest_window(self):
        feed = WindowFeed(self.bucket(), [self.public("trainer")])
        feed.refresh()
        return feed.newest

    def upload_id(self, window, worker):
        return layout.UploadId(window.number, self.public(worker))

    def upload(self, window, worker, body):
        self.bucket().put(layout.upload(self.upload_id(window, worker)), body)

    def verdict_on(self, window, worker, validator="validator"):
        """Lets the validator work until the bucket holds its verdict."""
        place = self.bucket(), window.run, self.public(validator), self.upload_id(window, worker)
        return self.run_until(lambda: read_verdict(*place), validator)

    def scores(self):
        validator = self.public("validator")
        scores = self.bucket().read(Scores, layout.scores(validator), [validator])
        return scores.workers if scores else {}
