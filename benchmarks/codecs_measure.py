"""Chooses what to time on each case, and times it."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import codecs_zipnn
from codecs_cases import Case, Kind, write_repeated
from codecs_results import ALL, AVX2, CODECS, ONE, PEERS, Measure, Results, Section
from figures import seconds
from states import State, bytes_of, mapped, size_of

_DTYPE_NAMES = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32", "float8_e4m3fn": "FP8"}
_ANCHORS = ("anchor", "zstd")
_ROUNDS_OFF_THE_HEADLINE = 3


@dataclass(frozen=True)
class Bench:
    programs: Path
    scratch: Path
    least_bytes: float
    rounds: int
    results: Results

    def measure(self, case: Case) -> Section:
        state = mapped(case.new)
        copies = max(1, math.ceil(self.least_bytes * case.size_share / size_of(state)))
        section = Section(
            case.kind.name.lower(), case.origin, _main_dtype(state), copies, copies * size_of(state)
        )
        on_one, on_all, on_avx2 = _methods(case.kind)
        threads = self.results.threads
        jobs = ["floor"] * (case.kind is not Kind.ANCHORS) + [f"{name}:1" for name in on_one]
        jobs += [f"{name}:{threads}" for name in on_all if threads > 1]
        for line in self._run_jobs(case, copies, jobs):
            if line["method"] == "floor":
                section.floor_bytes = line["bytes"]
                section.share_changed = line["changed"] / line["elements"]
            else:
                self.results.simd = line["simd"]
                _record(section, line, ONE if line["threads"] == 1 else ALL)
        if self.results.simd.startswith("AVX3"):
            jobs = [f"{name}:1" for name in on_avx2]
            for line in self._run_jobs(case, copies, jobs, PULSE_SIMD="AVX2"):
                _record(section, line, AVX2)
        if case.kind is Kind.HEADLINE:
            self._time_command(case, section)
        if case.kind is Kind.ANCHORS and codecs_zipnn.is_installed():
            for setting, count in self._thread_counts():
                section.add("zipnn", setting, codecs_zipnn.measure_zipnn(state, copies, count))
        return section

    def _thread_counts(self) -> list[tuple[str, int]]:
        return [(ONE, 1)] + [(ALL, self.results.threads)] * (self.results.threads > 1)

    def _run_jobs(self, case: Case, copies: int, jobs: list[str], **variables: str) -> list[Any]:
        os.sync()  # So that no method competes with the writing of derived files.
        rounds = self.rounds
        if case.kind is not Kind.HEADLINE:
            rounds = min(rounds, _ROUNDS_OFF_THE_HEADLINE)
        command = [self.programs / "codec_bench", case.old, case.new, copies, rounds, *jobs]
        return [json.loads(line) for line in _run(command, variables).splitlines()]

    def _time_command(self, case: Case, section: Section) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            old, new, patch = case.old, case.new, Path(folder, "patch")
            if section.copies > 1:
                old = write_repeated(old, section.copies, Path(folder, "old.safetensors"))
                new = write_repeated(new, section.copies, Path(folder, "new.safetensors"))
                os.sync()
            pulse = self.programs / "pulse"
            for setting, count in self._thread_counts():
                diff = [pulse, "diff", old, new, "-o", patch, "--threads", count]
                # One round more, which leaves the files in the page cache.
                best = min(seconds(partial(_run, diff)) for _ in range(self.rounds + 1))
                section.add("command", setting, Measure(patch.stat().st_size, best))
            out = Path(folder, "out.safetensors" if new.is_file() else "out")
            _run([pulse, "apply", old, patch, "-o", out])
            if not _same_bits(mapped(out), mapped(new)):
                sys.exit("the patch of `pulse diff` did not give the new weights")


def _methods(kind: Kind) -> tuple[tuple[str, ...], ...]:
    """Those to time on one thread, on all, and on AVX2."""
    if kind is Kind.ANCHORS:
        return _ANCHORS, _ANCHORS, ("anchor",)
    if kind is Kind.HEADLINE:
        return (*CODECS, "dense", *PEERS), CODECS + PEERS, CODECS
    if kind is Kind.ALL_CHANGED:
        return (*CODECS, "dense", *PEERS, "anchor"), ("context", "anchor"), ("context", "anchor")
    return CODECS + PEERS, ("context",), ("context",)


def _record(section: Section, line: Any, setting: str) -> None:
    # An anchor's commit is only the benchmark's own copy.
    apply = line["stage"] + (0 if line["method"] in _ANCHORS else line["commit"])
    section.add(line["method"], setting, Measure(line["bytes"], line["diff"], apply))
    best = section.memcmp_seconds.get(setting, line["memcmp"])
    section.memcmp_seconds[setting] = min(best, line["memcmp"])


def _same_bits(one: State, other: State) -> bool:
    return one.keys() == other.keys() and all(
        bytes_of(one[name]).equal(bytes_of(other[name])) for name in one
    )


def _main_dtype(state: State) -> str:
    sizes: Counter[str] = Counter()
    for tensor in state.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    name = sizes.most_common(1)[0][0]
    return _DTYPE_NAMES.get(name, name)


def _run(command: list[Any], variables: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | (variables or {}), capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr.strip() or f"{words[0]} ended with status {done.returncode}")
    return done.stdout
