"""The modules that have no underscore, and every name, parameter and field that they export."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pulse_rl

_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__iter__"}
# PULSE makes these, and users only read them.
_RESULTS = (pulse_rl.Receipt, pulse_rl.Update)


def facts():
    for module in _public_modules(pulse_rl):
        yield f"{module.__name__}: module"
        for name in module.__all__:
            value = getattr(module, name)
            describe = _class_facts if inspect.isclass(value) else _call_facts
            yield from describe(f"{module.__name__}.{name}", value)
    yield f"pulse_rl.__version__: {type(pulse_rl.__version__).__name__}"
    yield from _vllm_facts()


def _vllm_facts():
    """The fields of vLLM's calls, from source that cannot be imported without vLLM."""
    source = Path(pulse_rl.__file__).with_name("integrations") / "vllm/_engine.py"
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ClassDef) and node.name in ("InitInfo", "UpdateInfo"):
            fields = (line for line in node.body if isinstance(line, ast.AnnAssign))
            yield from (f"vLLM's {node.name} has {ast.unparse(field)}" for field in fields)
        elif isinstance(node, ast.FunctionDef) and node.name == "status":
            yield from (f"vLLM's pulse_status has {key.value}" for key in node.body[-1].value.keys)


def _public_modules(module):
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not child.name.startswith("_"):
            yield from _public_modules(importlib.import_module(f"{module.__name__}.{child.name}"))


def _class_facts(name, kind):
    yield f"{name}: class"
    own = [base for base in kind.__mro__ if base.__module__.startswith("pulse_rl")]
    for base in kind.__mro__[1:-1]:
        if not base.__name__.startswith("_") and (base in own or base in kind.__bases__):
            yield f"{name}: is a {base.__name__}"
    if issubclass(kind, Exception):
        yield f"{name}.code: {kind.code!r}"
        return
    if issubclass(kind, tuple):
        yield f"{name}: unpacks as {', '.join(kind._fields)}"
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{f.name}: {_type_name(f.type)}" for f in dataclasses.fields(kind))
        if all(field.default is not dataclasses.MISSING for field in dataclasses.fields(kind)):
            yield from _call_facts(name, kind.__init__)
    elif "__init__" in vars(kind):
        assigned = re.findall(r"self\.([a-z]\w*)(?:: .*)? = ", inspect.getsource(kind.__init__))
        yield from (f"{name}.{attribute}: attribute" for attribute in assigned)
        if kind not in _RESULTS:
            yield from _call_facts(name, kind.__init__)
    for member, value in (item for base in own for item in vars(base).items()):
        if member in _PROTOCOLS - {"__call__"}:
            yield f"{name}.{member}: method"
        elif member in _PROTOCOLS or not member.startswith("_"):
            if inspect.isfunction(value):
                yield from _call_facts(f"{name}.{member}", value)
            elif member not in getattr(kind, "__dataclass_fields__", ()):
                yield f"{name}.{member}: attribute"


def _call_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"{name}(): needs {', '.join(needed) or 'nothing'}"
    for place, parameter in enumerate(parameters):
        call = f"{name}({parameter.replace(annotation=parameter.empty)})"
        by_name = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        yield f"{call}: {'by name' if by_name else f'at {place}'}"
        for choice in _choices(parameter.annotation):
            yield f"{name}({parameter.name}): takes {choice!r}"


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def _type_name(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return "str"
    return str(annotation) if typing.get_args(annotation) else annotation.__name__
