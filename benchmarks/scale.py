"""Measures how the commands and the Python API grow with bytes, patches and tensors.

    PYTHONPATH=python python benchmarks/scale.py OLD NEW [--only PART...]

OLD and NEW are BF16 checkpoint folders one step apart. The scratch folder needs room for 3.5
copies. The exit status is 1 if a target is missed.

commands  the time and memory of each command
catch_up  50 patches at once, beside one at a time; needs memory for four copies
tensors   100,000 tensors of 2 KiB, beside 10,000
"""

import argparse
import filecmp
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from commands import Run, add_program_options, run
from figures import MB, Figure, report, seconds
from safetensors.torch import save_file
from states import State, load, mapped, size_of

import pulse_rl

PATCHES = 50
TENSOR_COUNTS = 10_000, 100_000
TENSOR_SHAPE = 32, 32


def check_and_remove(result: Path, expected: Path) -> None:
    for file in expected.glob("*.safetensors"):
        if not filecmp.cmp(file, result / file.name, shallow=False):
            sys.exit(f"{result / file.name} is wrong")
    shutil.rmtree(result)


def each_command(
    args: argparse.Namespace, old: Path, new: Path, scratch: Path
) -> Iterator[tuple[str, Run]]:
    patch, out, stream, state = (scratch / name for name in ("patch", "out", "stream", "state"))
    yield "diff", run(args, "diff", old, new, "-o", patch)
    yield "apply", run(args, "apply", old, patch, "-o", out)
    check_and_remove(out, new)
    yield "publish, the first version", run(args, "publish", old, stream, "--state", state)
    yield "publish, a patch", run(args, "publish", new, stream, "--state", state)
    shutil.rmtree(state)
    yield "pull, the first version", run(args, "pull", stream, out, "--version", 0)
    yield "pull, a patch", run(args, "pull", stream, out)
    check_and_remove(out, new)


def commands(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    for label, done in each_command(args, args.old, args.new, scratch):
        yield Figure(label, done.peak_memory / MB, "MB", 1000, f"{done.seconds:.2f} s; {done.cpu}")


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.int16)


def write_history(args: argparse.Namespace, scratch: Path) -> str:
    """Publishes OLD and 50 steps, writes their patches, and returns the last digest.

    Each step makes the moves from OLD to NEW, one place further along than the step before.
    """
    before, after, new = load(args.old), load(args.old), mapped(args.new)
    moves = {}
    for name, tensor in before.items():
        distances = bits(new[name]) - bits(tensor)
        places = distances.nonzero().view(-1)
        moves[name] = places, distances[places]

    def advance(state: State, step: int) -> None:
        for name, (places, distances) in moves.items():
            bits(state[name])[(places + step) % state[name].numel()] += distances

    with pulse_rl.Publisher(scratch / "stream", dtype=None, anchor_every=2 * PATCHES) as publisher:
        publisher.publish(before)
        for step in range(PATCHES):
            advance(after, step)
            (scratch / f"{step}.patch").write_bytes(pulse_rl.diff(before, after))
            digest: str = publisher.publish(after).digest
            advance(before, step)
    return digest


def catch_up(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    digest = write_history(args, scratch)
    stream, out = scratch / "stream", scratch / "out"
    size = size_of(mapped(args.old))

    def compare(label: str, at_once: float, singly: float) -> Figure:
        detail = f"{at_once:.2f} s / {singly:.2f} s"
        return Figure(
            f"{label}, {PATCHES} at once / one at a time", at_once / singly, "x", 1, detail
        )

    def passes(done: Run) -> Iterator[Figure]:
        if done.result["digest"] != digest:
            sys.exit("the result has another digest")
        for label, moved in (("read", done.bytes_read), ("written", done.bytes_written)):
            yield Figure(f"  checkpoints {label}, patches included", moved / size, "x")
        yield Figure("  peak memory", done.peak_memory / MB, "MB", 1000, done.cpu)

    pull = partial(run, args, "pull", stream, out, "--version")
    pull(0)
    singly = sum(pull(version + 1).seconds for version in range(PATCHES))
    pull(0)
    done = pull(PATCHES)
    yield compare("pull", done.seconds, singly)
    yield from passes(done)
    shutil.rmtree(out)
    patches = [scratch / f"{step}.patch" for step in range(PATCHES)]
    singly = sum(
        run(args, "apply", out if step else args.old, patch, "-o", out).seconds
        for step, patch in enumerate(patches)
    )
    shutil.rmtree(out)
    done = run(args, "apply", args.old, *patches, "-o", out)
    yield compare("apply", done.seconds, singly)
    yield from passes(done)

    model = load(args.old)
    with pulse_rl.Subscriber(stream, threads=args.threads) as subscriber:

        def reach(version: int) -> None:
            with subscriber.stage(version=version) as update:
                update.apply_to(model)

        reach(0)
        singly = sum(seconds(partial(reach, version + 1)) for version in range(PATCHES))
        reach(0)
        yield compare("a subscriber", seconds(partial(reach, PATCHES)), singly)
    if pulse_rl.digest(model) != digest:
        sys.exit("the worker's weights are wrong")


def small_tensors(checkpoint: Path, count: int) -> State:
    """Cut from the checkpoint's largest tensor, which is repeated if need be."""
    source = max(mapped(checkpoint).values(), key=torch.numel).view(-1)
    elements = count * TENSOR_SHAPE[0] * TENSOR_SHAPE[1]
    pieces = source.repeat(-(-elements // len(source)))[:elements].view(count, *TENSOR_SHAPE)
    return {
        f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.weight": piece.clone()
        for i, piece in enumerate(pieces)
    }


def times_with(args: argparse.Namespace, count: int, scratch: Path) -> dict[str, float]:
    states = [small_tensors(checkpoint, count) for checkpoint in (args.old, args.new)]
    old, new = scratch / "old", scratch / "new"
    for state, folder in zip(states, (old, new), strict=True):
        folder.mkdir(parents=True)
        save_file(state, folder / "model.safetensors")
    times = {label: done.seconds for label, done in each_command(args, old, new, scratch)}

    stream = scratch / "from-memory"
    with pulse_rl.Publisher(stream, dtype=None, threads=args.threads) as publisher:
        publisher.publish(states[0]).wait()
        times["Python: publish a patch"] = seconds(partial(publisher.publish, states[1]))
    with pulse_rl.Subscriber(stream, threads=args.threads) as subscriber:
        subscriber.stage(version=0).apply_to(states[0])
        staged: list[pulse_rl.Update] = []
        times["Python: stage it"] = seconds(lambda: staged.append(subscriber.stage()))
        times["Python: apply_to"] = seconds(partial(staged[0].apply_to, states[0]))
    if pulse_rl.digest(states[0]) != pulse_rl.digest(states[1]):
        sys.exit("the worker's weights are wrong")
    return times


def tensors(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    few, many = TENSOR_COUNTS
    short, long = (times_with(args, count, scratch / str(count)) for count in TENSOR_COUNTS)
    for label, taken in long.items():
        detail = f"{taken:.2f} s / {short[label]:.3f} s; {1e6 * taken / many:.1f} us a tensor"
        # Linear growth is above the ratio of the counts, since only the few fit in cache.
        yield Figure(f"{label}, {many} / {few}", taken / short[label], "x", 2 * many / few, detail)


PARTS = {part.__name__: part for part in (commands, catch_up, tensors)}


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    for name in args.only:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            yield from PARTS[name](args, Path(scratch))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add_program_options(parser)
    return report(measure(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
