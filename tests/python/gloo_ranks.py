"""Runs a function on the ranks of a real gloo process group.

The ranks are forked from one server that has imported PyTorch, so a group starts in under a second.
"""

import multiprocessing
import os
import tempfile
import traceback

import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "peft",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
    ]
)
_TIMEOUT_SECONDS = 180


def run_ranks(size, function, *arguments):
    """What `function(rank, *arguments)` returned on each rank; None for one that died."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_context.Pipe(duplex=False) for _ in range(size)]
        processes = [
            _context.Process(target=_rank, args=(rank, size, folder, sender, function, arguments))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes, strict=True):
                process.start()
                sender.close()
            outcomes = [_outcome(receiver) for receiver, _ in pipes]
            assert not any(error for _, error in outcomes), "\n".join(e for _, e in outcomes)
            for process in processes:
                process.join(_TIMEOUT_SECONDS)
            assert [process.exitcode for process in processes] == [0] * size
        finally:
            for process in processes:
                process.kill()
    return [result for result, _ in outcomes]


def _outcome(receiver):
    if not receiver.poll(_TIMEOUT_SECONDS):
        return None, "a rank hung"
    try:
        return receiver.recv()
    except EOFError:
        return None, ""


def _rank(rank, size, folder, sender, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size
    )
    try:
        sender.send((function(rank, *arguments), ""))
    except BaseException:
        sender.send((None, f"rank {rank}: {traceback.format_exc()}"))
