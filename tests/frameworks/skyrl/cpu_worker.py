"""SkyRL's FSDP policy worker, with gloo in place of NCCL and a model that it makes on the CPU."""

from types import SimpleNamespace

import peft
import torch
import torch.distributed as dist
from skyrl.backends.skyrl_train.distributed.dispatch import MeshRank
from skyrl.backends.skyrl_train.workers.fsdp.fsdp_worker import FSDPPolicyWorkerBase
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM


class CpuPolicyWorker(FSDPPolicyWorkerBase):
    def init_worker_process_group(self):
        dist.init_process_group("gloo")
        rank, size = dist.get_rank(), dist.get_world_size()
        self.mesh_rank = MeshRank(
            dp=rank, sp=0, tp=0, pp=0, world_size=size, dp_size=size, pp_size=1
        )

    def init_model(self, model_path, num_training_steps=None):
        model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
        self._is_lora = (rank := self.cfg.policy.model.lora.rank) > 0
        if self._is_lora:
            lora = peft.LoraConfig(
                task_type=peft.TaskType.CAUSAL_LM, r=rank, target_modules=["v_proj"]
            )
            model = peft.get_peft_model(model, lora)
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.model = SimpleNamespace(model=model)
        self._is_multimodal_lm_only = False

    @torch.no_grad()
    def move_weights(self, by):
        for parameter in self.model.model.parameters():
            if parameter.requires_grad:
                parameter.add_(by)

    def broadcast_tensors(self):
        """What SkyRL's NCCL backend would send."""
        return dict(self._build_weight_source(torch.bfloat16, "nccl").iter_full())

    def end_run(self):
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

        self._weight_sync_engine.shutdown()
        del WeightTransferTrainerFactory._registry["delta"]
