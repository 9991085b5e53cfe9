"""vLLM's CPU worker, with PyTorch code for the kernels that its GPU wheel lacks."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """The methods that it adds stand for what a GPU engine does, or let a test break it."""

    def sleep(self, level=1):
        if level == 2:
            self.reset_weights()

    def break_loader(self, rank, after):
        """Has one rank's loader raise once it has taken `after` tensors."""
        model = self.model_runner.get_model()
        self._sound_loader = sound = model.load_weights

        def cut_short(weights):
            for index, weight in enumerate(weights):
                if index == int(after):
                    raise RuntimeError("out of memory, as the test asked")
                yield weight

        if self.rank == int(rank):
            model.load_weights = lambda weights: sound(cut_short(weights))

    def mend_loader(self):
        self.model_runner.get_model().load_weights = self._sound_loader

    def repack(self, enabled):
        """Has one weight shuffled after each load, as kernels with their own layout need."""
        layer = self.model_runner.get_model().model.layers[0].mlp.down_proj
        vars(layer.quant_method).pop("process_weights_after_loading", None)
        plain = layer.quant_method.process_weights_after_loading

        def shuffle(layer):
            layer.weight.data.copy_(layer.weight.flip(0))
            plain(layer)

        if enabled == "yes":
            layer.quant_method.process_weights_after_loading = shuffle


def store_keys_and_values(key, value, key_cache, value_cache, slots, *_args, **_kwargs):
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest
):
    block_size = key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        begin, end = query_start_loc[request : request + 2].tolist()
        past = torch.arange(length)
        blocks = block_table[request, past // block_size].long()
        output[begin:end] = torch.nn.functional.scaled_dot_product_attention(
            query[begin:end].transpose(0, 1),
            key_cache[blocks, :, past % block_size].transpose(0, 1),
            value_cache[blocks, :, past % block_size].transpose(0, 1),
            attn_mask=past[None, :] <= past[length - (end - begin) :, None],
            scale=rest["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda _nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_kwargs: torch.empty(0)
_cpu_ops.cpu_attn_reshape_and_cache = store_keys_and_values
_cpu_ops.cpu_attention_with_kv_cache = attend
