"""The benchmarks name flags and JSON keys in strings, which only running them can check."""

import importlib
import os

from harness import find_program


def test_the_benchmarks_train_and_read_a_run(model, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    monkeypatch.setenv("PATH", str(find_program().parent), prepend=os.pathsep)
    runs = importlib.import_module("sparsity_runs")
    run = runs.Run(runs.Recipe(str(model), 2, lr=1e-3, eval_every=2), tmp_path, "fp32")

    for key in ("reward", "pass_at_1", "weight_sparsity", "gradient_sparsity"):
        assert 2 in run.series(key)
    analysis = run.compare(0, [2])[2]
    assert {"sparsity", "dense_bytes"} <= analysis.keys()
    assert {"paper", "values", "no_context", "context"} <= analysis["steps"][0]["bytes"].keys()
    weights = run.first_weights()
    for group, key in ("adam", "share_above_critical"), ("frozen", "BF16"), ("typical", "sparsity"):
        assert 0 <= weights[group][key] <= 1
    assert weights["size"]["median"] > 0
