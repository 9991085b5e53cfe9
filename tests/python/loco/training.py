"""A small model, its steps, and LoCo's algorithm in plain PyTorch."""

import copy
import io
from contextlib import contextmanager, suppress

import torch

import pulse_rl

SYNC_EVERY = 3


def new_model(dtype=torch.float32, device="cpu"):
    """It has a tied weight, a frozen one, and one that is not contiguous."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(101, 90), torch.nn.Linear(90, 90), torch.nn.Linear(90, 101)
    ).to(device, dtype)
    with torch.no_grad():
        model[0].weight.mul_(0.02)
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model[1].weight.data = model[1].weight.data.t()
    return model


def new_optimizer(model):
    return torch.optim.AdamW(trained(model).values(), lr=1e-5)


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def backward(model, replica, step):
    generator = torch.Generator().manual_seed(100 * step + replica)
    tokens = torch.randint(101, (2, 64), generator=generator).to(model[0].weight.device)
    torch.nn.functional.cross_entropy(model(tokens[0]), tokens[1]).backward()


def train(model, optimizer, replica, steps):
    for step in steps:
        backward(model, replica, step)
        optimizer.step()
        optimizer.zero_grad()


class Replica:
    def __init__(self, index, model=None, **options):
        self.index = index
        self.model = new_model() if model is None else model
        self.optimizer = new_optimizer(self.model)
        self.loco = pulse_rl.LoCo(
            self.model, self.optimizer, **{"sync_every": SYNC_EVERY, "timeout": 60, **options}
        )

    def train(self, steps):
        train(self.model, self.optimizer, self.index, steps)

    @contextmanager
    def unflushed(self):
        """LoCo's block, left as a job that is stopped would leave it."""
        with suppress(InterruptedError), self.loco:
            yield
            raise InterruptedError

    def run(self, steps):
        with self.unflushed():
            self.train(steps)
        return self

    def digests(self):
        """Of this rank's weights and each of LoCo's buffers."""
        state = self.loco.state_dict()
        found = {name: digest(state[name]) for name in ("theta", "momentum", "error")}
        return {"weights": digest(trained(self.model)), **found}

    def save(self):
        file = io.BytesIO()
        torch.save([part.state_dict() for part in (self.model, self.optimizer, self.loco)], file)
        return file.getvalue()

    def load(self, saved):
        states = torch.load(io.BytesIO(saved))
        for part, state in zip((self.model, self.optimizer, self.loco), states, strict=True):
            part.load_state_dict(state)
        return self


def digest(tensors):
    local = {name: t.to_local() if hasattr(t, "to_local") else t for name, t in tensors.items()}
    return pulse_rl.digest({name: t.detach().cpu().contiguous() for name, t in local.items()})


def reference(replicas, rounds, gated, start=None):
    """What `Replica.digests` should give on each rank, in the paper's mode or the dense one."""
    start = new_model() if start is None else start
    models = [copy.deepcopy(start) for _ in range(replicas)]
    optimizers = [new_optimizer(model) for model in models]
    theta = {
        name: p.detach().to("cpu", torch.float32, copy=True) for name, p in trained(start).items()
    }
    momentum = {name: torch.zeros_like(t) for name, t in theta.items()}
    errors = [copy.deepcopy(momentum) for _ in models]
    for first in range(0, rounds * SYNC_EVERY, SYNC_EVERY):
        for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            train(model, optimizer, index, range(first, first + SYNC_EVERY))
        for name, old in theta.items():
            weights = [model.get_parameter(name).detach() for model in models]
            total = torch.zeros_like(old)
            for w, error in zip(weights, errors, strict=True):
                s = (old.to(w.dtype).float() - w.float().cpu()) + error[name]
                gate = (old.bfloat16() != (old - s).bfloat16()) | (not gated)
                total += torch.where(gate, s, 0)
                error[name] = torch.where(gate, 0, s)
            mean = total / replicas
            momentum[name] = 0.9 * momentum[name] + mean
            theta[name] = old - 0.7 * (mean + 0.9 * momentum[name])
            for w in weights:
                w.copy_(theta[name])
    shared = {
        "weights": digest(trained(models[0])),
        "theta": digest(theta),
        "momentum": digest(momentum),
    }
    return [{**shared, "error": digest(error)} for error in errors]


def failure_of(action):
    try:
        action()
    except pulse_rl.PulseError as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"
