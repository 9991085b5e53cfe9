"""One site under transformers' or TRL's trainer: callback_site.py FOLDER NUMBER KIND."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from torch.distributed.fsdp import FSDPModule

import pulse_rl
from pulse_rl.integrations.loco import LoCoCallback
from pulse_rl.integrations.transformers import PulseCallback

STEPS = 10


class Watcher(transformers.TrainerCallback):
    def __init__(self):
        self.evaluated = {}

    def on_evaluate(self, args, state, control, model, **_):
        self.evaluated[state.global_step] = digest_of(model)


def digest_of(model):
    parts = model.named_parameters()
    whole = {name: p.full_tensor() if hasattr(p, "full_tensor") else p for name, p in parts}
    return pulse_rl.digest({name: tensor.detach() for name, tensor in whole.items()})


def allow_fsdp_on_the_cpu():
    """Accelerate chooses FSDP only for GPUs. All that it does after that choice works on gloo."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def new_trainer(folder, number, kind="trainer", steps=STEPS, publishes=False, **options):
    keys = {"key": folder / f"site-{number}.key", "trust": folder}
    callbacks = [LoCoCallback(folder / "store", sync_every=4, **keys, **options), Watcher()]
    if publishes:
        callbacks.append(PulseCallback(folder / "stream", every=publishes))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    settings = {"output_dir": folder / f"out-{number}", "max_steps": steps, "seed": number}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 1e-4}
    settings |= {"save_steps": 3, "eval_steps": 3, "eval_strategy": "steps", "bf16": False}
    settings |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    if kind == "fsdp2":
        allow_fsdp_on_the_cpu()
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if kind == "grpo":
        import trl

        data = Dataset.from_dict({"prompt": [f"{a}+1=" for a in range(8)]})
        return trl.GRPOTrainer(
            model,
            lambda completions, **_: [float(len(set(text))) for text in completions],
            trl.GRPOConfig(**settings, num_generations=4, max_completion_length=4),
            data,
            data.select(range(2)),
            transformers.AutoTokenizer.from_pretrained(folder / "model"),
            callbacks=callbacks,
        )
    rows = torch.randint(10, (32, 6), generator=torch.Generator().manual_seed(number)).tolist()
    data = Dataset.from_dict({"input_ids": rows, "labels": rows})
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, arguments, None, data, data, callbacks=callbacks)


def outcome(trainer):
    (watcher,) = (one for one in trainer.callback_handler.callbacks if isinstance(one, Watcher))
    sharded = isinstance(trainer.model, FSDPModule)
    return {"end": digest_of(trainer.model), "evaluated": watcher.evaluated, "sharded": sharded}


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, number = Path(sys.argv[1]), int(sys.argv[2])
    trainer = new_trainer(folder, number, sys.argv[3], quorum=2)
    trainer.train()
    Path(folder, f"{number}-{os.environ['RANK']}.json").write_text(json.dumps(outcome(trainer)))
