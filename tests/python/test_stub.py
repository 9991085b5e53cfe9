import ast
from pathlib import Path

from nanobind.stubgen import StubGen

from pulse_rl import _core


def parameters(source):
    """Each function's parameter names, by its qualified name."""
    module = ast.parse(source)
    scopes = [module, *(node for node in module.body if isinstance(node, ast.ClassDef))]
    return {
        (getattr(scope, "name", ""), node.name): [
            [argument.arg for argument in group] for group in (node.args.args, node.args.kwonlyargs)
        ]
        for scope in scopes
        for node in scope.body
        if isinstance(node, ast.FunctionDef)
    }


def test_the_stub_matches_the_extension():
    generated = StubGen(_core)
    generated.put(_core)
    written = Path(_core.__file__).with_name("_core.pyi").read_text()
    assert parameters(written) == parameters(generated.get())
