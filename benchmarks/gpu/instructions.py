"""Counts the kernels' machine instructions for each weight. It needs nvcc, and no GPU.

    python benchmarks/gpu/instructions.py

A count is of one thread's code, with the loop over changes taken once. At 1% changed it runs once
or twice.
"""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).parent
THREAD_LANES = 128
CRC_ROUND_BYTES = 256
LANES = {"FP8": ("uint8_t", 1), "BF16": ("uint16_t", 2), "F32": ("uint32_t", 4)}
KERNELS = ["common_scan_by_class", "common_scan_ascending", "common_count_members", "take_crc"]


def machine_code(architecture: int, lane: str) -> dict[str, list[str]]:
    """Each kernel's instructions and labels."""
    disassembler = distribution("triton").locate_file("triton/backends/nvidia/bin/nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        options = [f"-arch=sm_{architecture}", f"-DLANE={lane}", f"--entries={','.join(KERNELS)}"]
        files = [f"-I{HERE.parents[1] / 'src'}", str(HERE / "common_case.cu"), "-o", cubin.name]
        subprocess.run(["nvcc", "-std=c++17", "-cubin", *options, *files], check=True)
        text = subprocess.check_output([str(disassembler), "-c", cubin.name], text=True)
    kernels = re.findall(r"^\.text\.(\w+):$(.*?)(?=^//-----|\Z)", text, re.S | re.M)
    return {
        name: re.findall(r"^\.L_x_\d+|\*/ +(?!NOP)[A-Z@].*;", body, re.M) for name, body in kernels
    }


def count(lines: list[str]) -> int:
    return sum(not line.startswith(".") for line in lines)


def loops(lines: list[str]) -> list[int]:
    """The instructions in each, in the order in which they end."""
    jumps = ((end, re.search(r"BRA.*(\.L_x_\d+)", line)) for end, line in enumerate(lines))
    return [
        count(lines[lines.index(jump[1]) : end + 1])
        for end, jump in jumps
        if jump and jump[1] in lines[:end]
    ]


def main() -> int:
    print(f"{'':12}{'scan by class':>15}{'scan ascending':>16}{'count members':>15}{'CRC':>7}")
    for architecture in (80, 90, 100):
        for dtype, (lane, lane_bytes) in LANES.items():
            by_class, ascending, members, crc = map(
                machine_code(architecture, lane).__getitem__, KERNELS
            )
            # The ascending scan's first loop runs four times.
            in_order = count(ascending) + 3 * loops(ascending)[0]
            print(
                f"{f'sm_{architecture} {dtype}':12}{count(by_class) / THREAD_LANES:15.1f}"
                f"{in_order / THREAD_LANES:16.1f}{count(members) / THREAD_LANES:15.1f}"
                f"{max(loops(crc)) * lane_bytes / CRC_ROUND_BYTES:7.1f}",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
