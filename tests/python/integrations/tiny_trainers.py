"""A tiny model and tokenizer for transformers' and TRL's trainers, made without a download."""

import tempfile

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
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
