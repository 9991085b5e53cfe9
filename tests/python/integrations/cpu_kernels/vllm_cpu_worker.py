"""vLLM's CPU worker, with PyTorch code for the kernels that its GPU wheel lacks."""

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    """The methods that it adds stand for what a GPU engine does, or let a test break it."""

    def sleep(self, level=1):
        if level == 2:
            self.reset_weights()

    def break_processing(self, rank):
        """Has one rank raise while it processes its weights, until `mend_processing`."""

        def fail(_layer):
            raise RuntimeError("out of memory, as the test asked")

        if self.rank == int(rank):
            self._last_layer().mlp.down_proj.quant_method.process_weights_after_loading = fail

    def mend_processing(self):
        method = self._last_layer().mlp.down_proj.quant_method
        vars(method).pop("process_weights_after_loading", None)

    def flip_a_bit(self, rank):
        if self.rank == int(rank):
            self._last_layer().self_attn.o_proj.weight.data.view(torch.uint8)[3, 4] ^= 1

    def _last_layer(self):
        return self.model_runner.get_model().model.layers[-1]


class RepackingWorker(Worker):
    """Its down projections keep their weights in tiles, which is all that they can compute with."""

    def load_model(self, *arguments, **options):
        method = UnquantizedLinearMethod
        process, apply = method.process_weights_after_loading, method.apply

        def pack(self, layer):
            process(self, layer)
            if layer.prefix.endswith("down_proj"):
                tiles = layer.weight.data.unflatten(1, (-1, 8)).transpose(0, 1).contiguous()
                replace_parameter(layer, "weight", tiles)

        def multiply(self, layer, x, bias=None, **rest):
            if layer.weight.ndim == 2:
                return apply(self, layer, x, bias, **rest)
            return torch.nn.functional.linear(x, layer.weight.transpose(0, 1).flatten(1), bias)

        method.process_weights_after_loading, method.apply = pack, multiply
        return super().load_model(*arguments, **options)


class Mxfp4Worker(Worker):
    """Uses vLLM's emulation of MXFP4, with PyTorch in place of the library that it unpacks with."""

    def load_model(self, *arguments, **options):
        from vllm.model_executor.kernels.linear.mxfp4 import emulation

        def unpack(pairs, exponents, dtype):
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).long()
            scales = (exponents.float() - 127).exp2().repeat_interleave(32, -1)
            return (torch.cat([sizes, -sizes])[codes] * scales).to(dtype)

        emulation.has_quark, emulation.dequant_mxfp4 = lambda: True, unpack
        emulation._ACTIVATION_QUANT_DEQUANT_FUNCS[emulation.kMxfp4Dynamic] = lambda inputs: inputs
        linear.register_linear_kernel(
            emulation.EmulationMxfp4LinearKernel, PlatformEnum.CPU, "mxfp4"
        )
        return super().load_model(*arguments, **options)


# The class was renamed in 0.36.
_BlockKernel = getattr(linear, "Fp8BlockLinearKernel", None) or linear.Fp8BlockScaledMMLinearKernel


class BlockFp8Kernel(_BlockKernel):
    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        return A.float() @ dequantised(B, Bs).T


def dequantised(weight, scales):
    return weight.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)


def run_experts(_self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_rest):
    chosen = topk_ids if expert_map is None else expert_map[topk_ids]
    output.zero_()
    for expert in set(chosen.flatten().tolist()) - {-1}:  # That stands for another rank's.
        tokens, choices = torch.where(chosen == expert)
        gate, up = (hidden_states[tokens] @ w1[expert].T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
        shares = topk_weights[tokens, choices, None]
        output.index_add_(0, tokens, (result * shares).to(output.dtype))


def run_fp8_experts(self, output, hidden_states, w1, w2, **rest):
    weights = dequantised(w1, self.w1_scale), dequantised(w2, self.w2_scale)
    run_experts(self, output, hidden_states.float(), *weights, **rest)


def gather_unequal(self, tensors, dim, sizes):
    """Data-parallel replicas send each other their tokens, for the experts."""
    gathered = [None] * self.world_size
    torch.distributed.all_gather_object(gathered, tensors, group=self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*gathered, strict=True)]


def sum_and_split(self, tensor, dim, sizes):
    total = sum(gather_unequal(self, [tensor[None]], 0, None)[0])
    return total.split(sizes, dim)[self.rank_in_group]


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


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_unequal, sum_and_split
torch.ops._C.init_cpu_memory_env = lambda _nodes: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_kwargs: torch.empty(0)
_cpu_ops.cpu_attn_reshape_and_cache = store_keys_and_values
_cpu_ops.cpu_attention_with_kv_cache = attend
cpu_moe.CPUUnquantizedExperts.apply = run_experts
cpu_moe.CPUExpertsFp8.apply = run_fp8_experts
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda *weights: weights
cpu_moe.cpu_prepack_moe_weight = lambda weight, _instructions: weight.data
linear.register_linear_kernel(BlockFp8Kernel, PlatformEnum.CPU, "fp8_block")
linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
