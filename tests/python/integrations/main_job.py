"""Trains a pretrained model with TRL's GRPOTrainer, and checks that another process, which has only
the stream, gives the same logits to the bit at every step.

    python main_job.py STREAM

It needs pulse-rl[trl] and nothing of this checkout. STREAM must be new.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile

# TRL reports each trainer to its makers, unless this is set before it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulse_rl

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
PROMPTS = ["Two plus two is", "The capital of France is", "Water boils at", "A prime number is"]
PROBE = "The quick brown fox"


@torch.no_grad()
def logits_hash(model, tokenizer):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Sums depend on how they are split.
    logits = model(**tokenizer(PROBE, return_tensors="pt")).logits
    torch.set_num_threads(threads)
    if not logits.isfinite().all():
        raise SystemExit("the logits are not finite")
    return hashlib.sha256(logits.contiguous().view(torch.uint8).numpy()).hexdigest()


def serve(stream, steps):
    """The worker: builds its model from version 0, then patches it in place."""
    with tempfile.TemporaryDirectory() as folder, pulse_rl.Subscriber(stream) as subscriber:
        for version in range(steps + 1):
            with subscriber.stage(version=version) as update:
                if version == 0:
                    pulse_rl.pull(stream, f"{folder}/model", version=0)
                    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/model")
                    model = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
                update.apply_to(model)
            info = update.info
            report = {"step": info.step, "full": info.full, "bytes": info.bytes}
            report |= {"changed": info.share_changed, "logits": logits_hash(model, tokenizer)}
            print(json.dumps(report), flush=True)


class Referee(transformers.TrainerCallback):
    """Casts the trainer's weights without PULSE, and compares their logits with the worker's."""

    def __init__(self, name, tokenizer, worker, publishing):
        self._reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        self._tokenizer = tokenizer
        self._worker = worker
        self._publishing = publishing
        self.seen = []

    def on_step_end(self, args, state, control, model, **_):
        step = state.global_step
        self._reference.load_state_dict(model.state_dict())
        expected = logits_hash(self._reference, self._tokenizer)
        self._publishing.receipt.wait()
        report = json.loads(self._worker.stdout.readline() or "null")
        if report is None or (report["step"], report["logits"]) != (step, expected):
            raise SystemExit(f"step {step}: the trainer has {expected}, and the worker {report}")
        if step > 0 and (report["full"] or not report["changed"] or expected in self.seen):
            raise SystemExit(f"step {step} was not a patch that changed the logits: {report}")
        self.seen.append(expected)
        print(
            f"step {step}: same logits; {report['changed']:.2%} of weights changed, "
            f"{report['bytes']:,} bytes sent",
            flush=True,
        )

    on_train_begin = on_step_end


def first_available(names):
    for name in names:
        try:
            return name, AutoTokenizer.from_pretrained(name)
        except OSError as error:
            print(f"{name} is not available: {error}", file=sys.stderr)
    raise SystemExit("no model could be downloaded")


def reward(completion_ids, **_):
    """Differs between any two completions, so that no group's advantages are all zero."""
    return [sum(ids) / 10_000 for ids in completion_ids]


def train(stream, steps, names, worker):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from pulse_rl.integrations.transformers import PulseCallback

    name, tokenizer = first_available(names)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    print(f"training {name}", flush=True)
    publishing = PulseCallback(stream)
    referee = Referee(name, tokenizer, worker, publishing)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=steps,
            learning_rate=1e-6,
            lr_scheduler_type="constant",
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=6,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            reward,
            config,
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            processing_class=tokenizer,
            callbacks=[publishing, referee],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    if len(referee.seen) != steps + 1:
        raise SystemExit(f"only {len(referee.seen)} versions were compared")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stream")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", help=f"default: the first available of {', '.join(MODELS)}")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.worker:
        serve(args.stream, args.steps)
        return
    command = [sys.executable, __file__, args.stream, "--steps", str(args.steps), "--worker"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            train(args.stream, args.steps, [args.model] if args.model else MODELS, worker)
            if worker.wait(120):
                raise SystemExit("the worker failed")
        finally:
            worker.kill()


if __name__ == "__main__":
    main()
