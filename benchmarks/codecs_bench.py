"""`make bench`: PULSE's codecs beside their peers and the limits, in one table.

Without OLD and NEW it measures real steps of GRPO on a pretrained model, which it trains first
unless the cache holds them. docs/benchmarks.md has the method.
"""

import argparse
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from codecs_cases import named_cases, trained_cases
from codecs_measure import Bench
from codecs_results import Results
from codecs_runs import MODEL
from codecs_table import heading, section_lines
from safetensors import SafetensorError
from states import mapped, size_of

ROOT = Path(__file__).parents[1]
# Old, new and patched weights, and an anchor with its decoded copy.
COPIES_IN_MEMORY = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("old", nargs="?", type=Path, help="a safetensors file, or a folder of them")
    add("new", nargs="?", type=Path, help="the same tensors, after a step")
    add("--gigabytes", type=float, default=1, help="repeat smaller checkpoints up to this size")
    add("--rounds", type=int, default=5, help="the most that a method gets; the best counts")
    add("--cache", type=Path, default=ROOT / "build/bench", help="for runs and derived files")
    add("--programs", type=Path, default=ROOT / "build/release/bin", help="pulse and codec_bench")
    add("--json", type=Path, help="write the figures here")
    add("--plot", type=Path, help="draw the step of about 1%%, or yours, into this SVG")
    add("--show", type=Path, metavar="JSON", help="print and plot an earlier run's figures")
    args = parser.parse_args()
    if args.old and not args.new:
        parser.error("give both OLD and NEW, or neither")
    if args.rounds < 1 or not 0 <= args.gigabytes < float("inf"):
        parser.error("--rounds must be at least 1, and --gigabytes at least 0")
    if not args.show and not (args.programs / "codec_bench").is_file():
        parser.error(f"there is no codec_bench in {args.programs}; `make bench` builds it")
    return args


def check_size(args: argparse.Namespace) -> None:
    sizes = []
    for path in filter(None, (args.old, args.new)):
        try:
            sizes.append(size_of(mapped(path)))
        except (OSError, SafetensorError) as error:
            sys.exit(f"cannot read {path}: {error}")
    if 0 in sizes:
        sys.exit("OLD and NEW must both hold weights")
    needed = COPIES_IN_MEMORY * max([args.gigabytes * 1e9, *sizes])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        sys.exit(
            f"this needs {needed / 1e9:.0f} GB of memory, and there are {memory / 1e9:.0f}; "
            "lower --gigabytes, or name one shard of each checkpoint"
        )


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def measure(args: argparse.Namespace) -> Results:
    """Prints each section as it comes."""
    check_size(args)
    model = "Your checkpoints" if args.old else f"GRPO on {Path(MODEL).name}"
    results = Results(model, processor_name(), threads=min(len(os.sched_getaffinity(0)), 16))
    args.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.cache) as folder:
        scratch = Path(folder)
        bench = Bench(args.programs, scratch, args.gigabytes * 1e9, args.rounds, results)
        cases = (
            named_cases(args.old, args.new, scratch)
            if args.old
            else trained_cases(args.cache, scratch)
        )
        for case in cases:
            results.sections.append(bench.measure(case))
            if len(results.sections) == 1:
                print(*heading(results), sep="\n")
            print(*section_lines(results.sections[-1]), sep="\n", flush=True)
    return results


def main() -> None:
    args = parse_arguments()
    if args.show:
        results = Results.read(args.show)
        print(*heading(results), sep="\n")
        for section in results.sections:
            print(*section_lines(section), sep="\n")
    else:
        results = measure(args)
    if args.json:
        results.write(args.json)
    if args.plot:
        from codecs_plot import draw_plot  # Only this needs matplotlib.

        draw_plot(results, args.plot)


if __name__ == "__main__":
    main()
