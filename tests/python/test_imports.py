"""The package's imports form layers with no cycle. Those inside functions count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "python"

# A module may import from its own package, and from the lines above that package's.
LAYERS = [
    "_core _errors _records _task",
    "_draws _handle _json_file _options _outage _releases _stores",
    "_arrays _fleet _retries _streams",
    "_model",
    "_ranks",
    "_export _receive",
    "_patches _publish",
    "_loco",
    "__init__",
    "integrations",
    "_rl",
    "_report",
    "__main__",
]
HEIGHTS = {name: height for height, line in enumerate(LAYERS) for name in line.split()}


def import_graph(source):
    """Each module of the package, to those of the package that it imports."""
    files = {
        ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (source / "pulse_rl").rglob("*.py*")
        if file.suffix in (".py", ".pyi")
    }

    def imported(module, file):
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = [package.rsplit(".", node.level - 1)[0]] if node.level else []
                origin = ".".join(filter(None, [*start, node.module]))
                for alias in node.names:
                    yield name if (name := f"{origin}.{alias.name}") in files else origin

    return {module: files.keys() & imported(module, file) for module, file in files.items()}


def layer_of(module):
    return f"{module}.__init__".split(".")[1]


def check(graph):
    graphlib.TopologicalSorter(graph).prepare()
    upward = [
        f"{module} imports {other}"
        for module, others in graph.items()
        for other in others
        if layer_of(other) != layer_of(module)
        and HEIGHTS[layer_of(other)] >= HEIGHTS[layer_of(module)]
    ]
    assert not upward


def test_imports_go_down_the_layers_and_form_no_cycle():
    graph = import_graph(SOURCE)
    assert len(graph) > len(HEIGHTS)
    check(graph)


@pytest.mark.parametrize(
    ("line", "failure"),
    [("from . import a", graphlib.CycleError), ("import pulse_rl._rl", AssertionError)],
)
def test_a_bad_import_inside_a_function_is_found(line, failure, tmp_path):
    model = tmp_path / "pulse_rl/_model"
    model.mkdir(parents=True)
    (model.parent / "_rl.py").touch()
    (model / "a.py").write_text("from pulse_rl._model.b import f")
    (model / "b.py").write_text(f"def f(): {line}")
    with pytest.raises(failure):
        check(import_graph(tmp_path))


SYNC = """
import sys, numpy, pulse_rl

with pulse_rl.Publisher(sys.argv[1], dtype=None) as publisher:
    publisher.publish({"w": numpy.ones(3)})
with pulse_rl.Subscriber(sys.argv[1]) as subscriber:
    subscriber.stage().apply_to({"w": numpy.zeros(3)})
print(*sys.modules)
assert "LoCo" in dir(pulse_rl) and not hasattr(pulse_rl, "Loco")
from pulse_rl import *
assert LoCo.__name__ == "LoCo"
"""


def test_syncing_weights_imports_only_the_layers_that_it_needs(stream):
    run = subprocess.run([sys.executable, "-c", SYNC, stream], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    loaded = run.stdout.split()
    layers = {layer_of(module) for module in loaded if module.startswith("pulse_rl")}
    assert "_publish" in layers
    assert not layers & {"_loco", "_rl", "_report", "integrations"}
    assert "torch" not in loaded
