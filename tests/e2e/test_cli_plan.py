"""`pulse plan`: units as people type them, and projections against a real stream."""

import shlex

import numpy as np
import pytest

from harness import files_of, write_run, write_safetensors

SEVEN_B = {"--size": "7B", "--sparsity": "99%", "--step-time": "50s", "--bandwidth": "400Mbit/s"}


def words(options):
    return [word for pair in options.items() if pair[1] is not None for word in pair]


def test_a_plan_from_numbers_alone(pulse):
    plan = pulse.json("plan", *words(SEVEN_B), "--workers", 16, "--threads", 1)
    assert (plan["kind"], plan["parameters"], plan["dense_bytes"]) == ("plan", 7e9, 14e9)
    assert (plan["sparsity"], plan["step_seconds"], plan["bandwidth"]) == (0.99, 50, 400e6)
    dense, paper, ours = plan["methods"]
    assert [dense["name"], paper["name"], ours["name"]] == ["dense", "paper", "pulse"]
    assert (dense["sync_seconds"], dense["cold_start_seconds"]) == (560, 280)
    assert dense["bandwidth_for_90"] == pytest.approx(20e9, rel=0.01)
    assert dense["egress_bytes"] == 16 * 401 * 14e9
    assert paper["anchor_every"] == 50

    # Recorded runs with FP32 master weights take about 27 and 6.5 bits a change.
    context = plan["codecs"][0]
    assert 23 < 8 * paper["patch_bytes"] / 70e6 < 30
    assert 6 < 8 * context["patch_bytes"] / 70e6 < 8
    assert ours in plan["codecs"]
    assert ours["sync_seconds"] <= 1.1 * min(codec["sync_seconds"] for codec in plan["codecs"])
    assert plan["flags"][:2] == ["--codec", ours["codec"]]
    assert plan["by_bandwidth"][0]["best_codec"] == "context"


@pytest.mark.parametrize(
    ("size", "sparsity", "time", "rates", "expected"),
    [
        ("7b", "0.99", "6min", ("400Mbps", "50MB/s", "1 Gbit/s"), (14e9, 0.99, 360, 4e8, 4e8, 1e9)),
        (
            "14GB",
            "99.5",
            "1.5h",
            ("400mbps", "10GbE", "1GiB/s"),
            (14e9, 0.995, 5400, 4e8, 1e10, 2**33),
        ),
        ("135M", "100%", "50", ("2.5Gb/s", "50MBps", "1e9bit/s"), (27e7, 1, 50, 2.5e9, 4e8, 1e9)),
    ],
)
def test_units_as_people_type_them(pulse, size, sparsity, time, rates, expected):
    names = [*SEVEN_B, "--upload-bandwidth", "--store-bandwidth"]
    options = dict(zip(names, [size, sparsity, time, *rates], strict=True))
    plan = pulse.json("plan", *words(options), "--threads", 1)
    keys = [
        "dense_bytes",
        "sparsity",
        "step_seconds",
        "bandwidth",
        "upload_bandwidth",
        "store_bandwidth",
    ]
    assert [plan[key] for key in keys] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--bandwidth", "50mb/s", "could be bits or bytes a second; write 50Mbit/s or 50MB/s"),
        ("--bandwidth", "400MBPS", "could be bits or bytes"),
        ("--bandwidth", "50MB/S", "could be bits or bytes"),
        ("--bandwidth", "10G", "write 10Gbit/s or 10GB/s"),
        ("--bandwidth", "400", "could be bits or bytes"),
        ("--bandwidth", "400MHz", "a rate such as"),
        ("--bandwidth", "0Mbit/s", "from 1kbit/s"),
        ("--bandwidth", None, "--bandwidth is required"),
        ("--size", "7", "write 7B for billions of parameters, or 7GB"),
        ("--size", "7G", "could be parameters or bytes"),
        ("--size", "1,5B", "decimals or thousands"),
        ("--size", "8x7B", "such as 7B"),
        ("--size", None, "both --size and --sparsity"),
        ("--sparsity", "1", "could be 1% or 100%"),
        ("--sparsity", "101%", "such as 99% or 0.99"),
        ("--sparsity", "nan", "such as 99% or 0.99"),
        ("--step-time", "2 fortnights", "such as 50s"),
        ("--workers", "0", "--workers"),
    ],
)
def test_an_unclear_value_is_refused_with_its_cause(pulse, option, value, cause):
    message = pulse.fails("plan", *words(SEVEN_B | {option: value}), status=2)
    assert option in message and cause in message


def test_checkpoints_that_cannot_give_a_plan(pulse, run):
    def refusal(*arguments):
        return pulse.fails(
            "plan", *arguments, "--step-time", "1s", "--bandwidth", "1Gbps", status=2
        )

    assert "not two checkpoints" in refusal(run[0])
    assert "identical weights" in refusal(run[0], run[0])
    assert "not both" in refusal(*run[:2], "--sparsity", "99%")


def test_sizes_come_from_checkpoints_and_scale(pulse, run):
    (step,) = pulse.json("analyze", *run[-2:])["steps"]
    link = ("--step-time", "1s", "--bandwidth", "1kbit/s", "--threads", 1)
    plan = pulse.json("plan", run[0].parent, "--size", 1000 * step["elements"], *link)
    assert plan["sparsity"] == step["sparsity"]
    assert plan["methods"][1]["patch_bytes"] == 1000 * step["bytes"]["paper"]
    for codec in plan["codecs"]:
        assert codec["patch_bytes"] == 1000 * step["bytes"][codec["codec"]]
    assert not plan["methods"][2]["keeps_up"]
    assert plan["verdict"]["helps"] == "partly"
    assert "the workers need faster links" in plan["verdict"]["text"][1]


def test_the_flags_keep_a_cold_start_within_a_dense_download(pulse, tmp_path):
    # These bits hardly compress, so an anchor leaves the patches after it little time.
    bits = np.random.default_rng(0).integers(0, 2**14, 200_000, np.uint16)
    for step in (1, 2):
        tensors = {"w": ("U16", bits.shape, bits.tobytes())}
        write_safetensors(tmp_path / f"{step}.safetensors", tensors)
        bits[::100] += 1
    link = ("--step-time", "1h", "--bandwidth", "10kbit/s", "--threads", 1)
    plan = pulse.json("plan", "1.safetensors", "2.safetensors", *link)
    dense, paper, ours = plan["methods"]
    assert 0.9 < ours["cold_start_seconds"] / dense["cold_start_seconds"] <= 1
    assert ours["upload_bytes_per_step"] <= paper["upload_bytes_per_step"]
    assert plan["flags"][-2:] == ["--anchor-every", str(ours["anchor_every"])]
    assert "leave it out" in plan["verdict"]["text"][-1]


def test_a_link_that_outruns_the_codecs_is_called_so(pulse):
    plan = pulse.json("plan", *words(SEVEN_B | {"--bandwidth": "1000Tbit/s"}), "--threads", 1)
    text = " ".join(plan["verdict"]["text"])
    assert plan["verdict"]["helps"] == "no" and "would make syncs slower" in text
    assert "only more threads help" in text and "--anchor-every" not in text


def test_the_printed_commands_work_and_store_what_was_projected(pulse, tmp_path):
    run = write_run(tmp_path / "run", 8, rows=512)
    options = ["--step-time", "3s", "--bandwidth", "1Mbit/s", "--workers", 300, "--steps", 7]
    options += ["--anchor-every", 3, "--threads", 1]
    text = pulse("plan", *run[:2], *options).stdout
    publish, pull = (
        shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  pulse ")
    )
    assert len(text.splitlines()) <= 40 and "--poll" in pull

    for checkpoint in run:
        pulse(*[checkpoint if word == "CHECKPOINT" else word for word in publish])
    pulse(*pull, "--until", 7)
    assert files_of(tmp_path / "DIR") == files_of(run[7])

    ours = pulse.json("plan", *run[:2], *options)["methods"][2]
    versions = pulse.lines("log", "STREAM")
    assert {version["codec"] for version in versions[1:]} == {ours["codec"]}
    assert versions[1]["bytes"] == pytest.approx(ours["patch_bytes"], rel=0.02)
    stored = sum(
        path.stat().st_size for path in (tmp_path / "STREAM/data").rglob("*") if path.is_file()
    )
    assert stored == pytest.approx(ours["storage_bytes"], rel=0.002)


def test_a_plan_for_rounds_of_loco(pulse):
    plan = pulse.json("plan", *words(SEVEN_B | {"--sparsity": None}), "--loco", "--threads", 1)
    assert 0.5 < plan["sparsity"] < 0.9
    assert plan["loco"]["upload_bytes"] == 28e9 / 40
    assert plan["loco"]["link_seconds"] == pytest.approx(8 * (28e9 / 40 + 28e9 / 30) / 400e6)
