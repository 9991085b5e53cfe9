"""The modules that have no underscore, and every name, parameter and field that they export."""

import ast
import dataclasses
import importlib.util
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pulse_rl
from pulse_rl.integrations._in_place.host import Source
from pulse_rl.integrations._in_place.updater import RankUpdater

_PROTOCOLS = {"__call__": "callable", "__enter__": "a context manager", "__iter__": "iterable"}
_NEED_THEIR_FRAMEWORKS = ("verl", "nemo_rl", "skyrl", "vllm.draws", "vllm.trainer")
# PULSE makes these, and users only read them.
_RESULTS = (pulse_rl.Receipt, pulse_rl.Update)


def facts():
    for module_name in _public_modules(pulse_rl):
        yield module_name
        if module_name.removeprefix("pulse_rl.integrations.") in _NEED_THEIR_FRAMEWORKS:
            yield from (f"{module_name}.{name}" for name in _exports_in_source(module_name))
            continue
        module = importlib.import_module(module_name)
        for name in module.__all__:
            value = getattr(module, name)
            describe = _class_facts if inspect.isclass(value) else _call_facts
            yield from describe(f"{module.__name__}.{name}", value)
    yield f"pulse_rl.__version__: {type(pulse_rl.__version__).__name__}"
    yield from _vllm_facts()


def _vllm_facts():
    """The fields of vLLM's calls. Some are in source that cannot be imported without vLLM."""
    yield from (f"init_info.{field.name}" for field in dataclasses.fields(Source))
    yield from (f"pulse_status.{key}" for key in RankUpdater(None, None).call("status", {}))
    source = Path(pulse_rl.__file__).with_name("integrations") / "vllm/_transfer.py"
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.ClassDef) and node.name == "UpdateInfo":
            fields = (line.target.id for line in node.body if isinstance(line, ast.AnnAssign))
            yield from (f"update_info.{field}" for field in fields)
        elif isinstance(node, ast.Dict):
            yield from (f"pulse_status.{key.value}" for key in node.keys)


def _public_modules(package):
    yield package.__name__
    for child in pkgutil.iter_modules(package.__path__):
        if not child.name.startswith("_"):
            name = f"{package.__name__}.{child.name}"
            yield from _public_modules(importlib.import_module(name)) if child.ispkg else [name]


def _exports_in_source(module_name):
    source = Path(importlib.util.find_spec(module_name).origin).read_text()
    return ast.literal_eval(re.search(r"^__all__ = (.*)", source, re.MULTILINE)[1])


def _class_facts(name, kind):
    yield name
    if issubclass(kind, Exception):
        bases = (base.__name__ for base in kind.__mro__[1 : kind.__mro__.index(Exception)])
        yield from (f"{name}: is caught as {base}" for base in bases)
        yield f"{name}.code: {kind.code!r}"
        return
    if issubclass(kind, tuple):
        yield f"{name}: unpacks as {', '.join(kind._fields)}"
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
        if all(field.default is not dataclasses.MISSING for field in dataclasses.fields(kind)):
            yield from _call_facts(name, kind.__init__)
    elif "__init__" in vars(kind):
        assigned = re.findall(r"self\.([a-z]\w*)(?:: .*)? = ", inspect.getsource(kind.__init__))
        yield from (f"{name}.{attribute}" for attribute in assigned)
        if kind not in _RESULTS:
            yield from _call_facts(name, kind.__init__)
    own = [base for base in kind.__mro__ if base.__module__.startswith("pulse_rl")]
    for member, value in (item for base in own for item in vars(base).items()):
        if member in _PROTOCOLS:
            yield f"{name}: is {_PROTOCOLS[member]}"
        elif not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(value):
                yield from _call_facts(f"{name}.{member}", value)


def _call_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"{name}: needs {', '.join(needed) or 'no argument'}"
    for place, parameter in enumerate(parameters):
        call = f"{name}({parameter.name}=)"
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"{name}: takes further options"
        elif parameter.default is not parameter.empty:
            yield f"{call}: defaults to {parameter.default!r}"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{call}: is argument {place + 1}"
        yield from (f"{call}: takes {choice!r}" for choice in _choices(parameter.annotation))


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]
