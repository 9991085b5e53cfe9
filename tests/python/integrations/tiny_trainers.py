"""A tiny model and tokenizer for transformers' and TRL's trainers, made without a download."""

import tempfile

import requests
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    DefaultFlowCallback,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import pulse_rl

from .policy import CONFIG

QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}


def tiny_model(config=None):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config or LlamaConfig(**CONFIG), dtype=torch.float32)


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(CONFIG["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="w2",
        pad_token="w1",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


def tiny_trainer(folder, callbacks, model=None, **options):
    rows = torch.randint(3, 512, (8, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    defaults = QUIET | {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-5}
    return Trainer(
        model or tiny_model(),
        TrainingArguments(str(folder), **defaults | options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tiny_tokenizer(),
        callbacks=callbacks,
    )


def reward(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]


def server_mode_trainer(kind, folder, url, model=None, peft_config=None, **options):
    """`kind` is a GRPOTrainer or a class like it."""
    from trl import GRPOConfig

    defaults = QUIET | {"max_steps": 3, "learning_rate": 1e-5, "logging_steps": 1, "bf16": False}
    defaults |= {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3}
    defaults |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    config_class = options.pop("config_class", GRPOConfig)
    custom = {name: options.pop(name) for name in ["rollout_func"] if name in options}
    return kind(
        model or tiny_model(),
        reward,
        config_class(str(folder), **defaults | options),
        Dataset.from_dict({"prompt": [f"w{word} w9" for word in range(10, 50)]}),
        processing_class=tiny_tokenizer(),
        peft_config=peft_config,
        **custom,
    )


def own_rollouts(url, prompts, trainer):
    """As a `rollout_func` that sends its own request. The prompts come repeated."""
    ids = trainer.processing_class(prompts)["input_ids"]
    body = {"prompt": ids, "max_tokens": 3, "logprobs": 0, "return_token_ids": True}
    reply = requests.post(f"{url}/v1/completions", json=body, timeout=600)
    reply.raise_for_status()
    choices = reply.json()["choices"]
    return {
        "prompt_ids": ids,
        "completion_ids": [choice["token_ids"] for choice in choices],
        "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
    }


def stored(weights):
    """Without the tied head, which is sent once."""
    return {name: tensor for name, tensor in weights.items() if name != "lm_head.weight"}


def served(model):
    return {name: tensor.detach().bfloat16() for name, tensor in model.state_dict().items()}


def pulled(stream, **version):
    """The state of the model that `from_pretrained` makes of a version."""
    with tempfile.TemporaryDirectory() as folder:
        pulse_rl.pull(stream, f"{folder}/model", **version)
        state = AutoModelForCausalLM.from_pretrained(f"{folder}/model").state_dict()
        return {name: tensor.clone() for name, tensor in state.items()}


class Recorder(TrainerCallback):
    """`steps[n]` is what should be served after step n."""

    def __init__(self):
        self.steps = {}

    def on_step_end(self, args, state, control, model, **_):
        self.steps[state.global_step] = served(model)

    on_train_begin = on_step_end


class Reporter(TrainerCallback):
    """Keeps the logs of training steps, from the place that W&B's callback has in the trainer."""

    def __init__(self, trainer):
        self.logs = []
        trainer.callback_handler.callbacks.insert(self._place(trainer), self)

    @staticmethod
    def _place(trainer):
        kinds = [type(callback) for callback in trainer.callback_handler.callbacks]
        return kinds.index(DefaultFlowCallback) + 1

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.logs.append(dict(logs))
