"""Runs functions and scripts in processes of their own, such as the ranks of a real gloo group.

They are forked from one server that has imported PyTorch, so each starts in under a second.
"""

import io
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import traceback
from contextlib import redirect_stdout, suppress
from pathlib import Path

import torch.distributed as dist

import pulse_rl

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
        return _run_all([(_rank, rank, size, folder, function, arguments) for rank in range(size)])


def run_scripts(*commands):
    """What each printed. They run at once, with the environment that torchrun would give them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return _run_all([(_script, rank, len(commands), port, c) for rank, c in enumerate(commands)])


def _run_all(calls):
    receivers, processes = [], []
    try:
        for call in calls:
            receiver, sender = _context.Pipe(duplex=False)
            process = _context.Process(target=_report, args=(sender, *call))
            process.start()
            sender.close()
            receivers.append(receiver)
            processes.append(process)
        results, errors = zip(*map(_outcome, receivers), strict=True)
        assert not any(errors), "\n".join(errors)
        for process in processes:
            process.join(_TIMEOUT_SECONDS)
        assert [process.exitcode for process in processes] == [0] * len(calls)
    finally:
        for process in processes:
            process.kill()
    return list(results)


def _outcome(receiver):
    if not receiver.poll(_TIMEOUT_SECONDS):
        return None, "a process hung"
    with suppress(EOFError):
        return receiver.recv()
    return None, ""


def _report(sender, function, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        sender.send((function(*arguments), ""))
    except BaseException:
        sender.send((None, traceback.format_exc()))


def _rank(rank, size, folder, function, arguments):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    # A rank that left the group at once would break the connection that another is still making.
    dist.barrier()
    return function(rank, *arguments)


def _script(rank, size, port, command):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        CUDA_VISIBLE_DEVICES="",
        PYTHONPATH=str(Path(pulse_rl.__file__).parents[1]),
    )
    sys.argv = list(map(str, command))
    sys.path.insert(0, str(command[0].parent))
    with redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as ending:
            assert ending.code == 0, output.getvalue()
    return output.getvalue()
