"""What a publisher reads, and the layouts in which a target can be written."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pulse_rl._arrays import is_torch_tensor
from pulse_rl._arrays.devices import devices_of, wait_for
from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._model.casting import Casting, main_dtype
from pulse_rl._model.names import bare_pairs, bare_state, is_module
from pulse_rl._model.side_files import transformers_files
from pulse_rl._model.weight import Weight
from pulse_rl._records import Tensor, Weights


@dataclass
class Source:
    # An iterator can be read once, and may reuse a tensor's memory for the next.
    weights: list[Weight] | Iterator[Weight]
    aliases: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    stem: str = "model"
    dtype: str | None = None  # For config.json.


def read_source(
    weights: Weights, casting: Casting, merge_adapters: bool = False, like: object = None
) -> Source:
    """Each weight comes once its device has finished the caller's work."""
    source = _any_source(weights, casting, merge_adapters, like)
    if isinstance(source.weights, list):
        wait_for(devices_of(tensor for weight in source.weights for tensor in weight.inputs))
    return source


def _when_ready(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in pairs:
        wait_for(devices_of([tensor]))
        yield name, tensor


def _any_source(weights: Weights, casting: Casting, merge_adapters: bool, like: object) -> Source:
    if like is not None:
        return _exported_source(weights, like, casting, merge_adapters)
    if is_module(weights):
        return _module_source(weights, casting, merge_adapters)
    if merge_adapters:
        raise InvalidArgumentError("merge_adapters needs the PEFT model itself")
    if is_one_pass(weights):
        pairs: Any = weights
        return Source(casting.of_tensor(Weight(*pair)) for pair in _when_ready(bare_pairs(pairs)))
    named = {name: casting.of_tensor(w) for name, w in own_weights(weights).items()}
    casting.check_uncast(named.values())
    return Source(*split_ties(named))


def is_one_pass(weights: Weights) -> bool:
    if is_module(weights):
        return False
    tensor_like = is_torch_tensor(weights) or hasattr(weights, "__array__")
    if tensor_like or isinstance(weights, str | bytes) or not isinstance(weights, Iterable):
        raise InvalidArgumentError(
            "weights are a module, a state dict or an iterator of (name, tensor), "
            f"not a {type(weights).__name__}"
        )
    return not isinstance(weights, Collection)


def own_weights(weights: Any) -> dict[str, Weight]:
    """Every tensor by its bare name, in the layout that it has in memory."""
    if is_module(weights):
        from pulse_rl._model.modules import module_weights

        return module_weights(weights)
    state = bare_state(list(weights) if is_one_pass(weights) else weights)
    return {name: Weight(name, tensor) for name, tensor in state.items()}


def target_layouts(target: Any) -> list[Callable[[], dict[str, Weight]]]:
    """The layouts in which a stream may hold this model, the one that a publisher uses first."""
    layouts: list[Callable[[], dict[str, Weight]]] = [partial(own_weights, target)]
    if is_module(target):
        from pulse_rl._model import adapters, modules, saved_layout

        model = modules.unwrap(target)
        if adapters.has_adapter(model):
            layouts.insert(0, lambda: adapters.adapter_weights(model))
        elif saved_layout.is_transformers_model(model):
            layouts.insert(0, partial(_saved_weights, model, target))
    return layouts


def has_fixed_names(target: Any) -> bool:
    """False if other tensors can become the target's weights while none is added or moved."""
    if not is_module(target):
        return True
    from pulse_rl._model import adapters, modules

    return not adapters.has_adapter(modules.unwrap(target))


def _saved_weights(model: Any, wrapped: Any) -> dict[str, Weight]:
    from pulse_rl._model.saved_layout import SavedLayout

    weights = own_weights(wrapped)
    return SavedLayout(model, weights).convert(weights)


def split_ties(
    weights: Mapping[str, Weight], declared: Collection[re.Pattern[str]] = ()
) -> tuple[list[Weight], dict[str, str]]:
    """Keeps one name of each tied set: the first that the model does not declare as a tie."""
    sets: dict[Hashable, list[str]] = {}
    for name, weight in weights.items():
        sets.setdefault((weight.identity(), weight.cast), []).append(name)
    aliases = {}
    for names in (names for names in sets.values() if len(names) > 1):
        stored = min(names, key=lambda name: any(key.search(name) for key in declared))
        aliases.update({name: stored for name in names if name != stored})
    return [weight for name, weight in weights.items() if name not in aliases], aliases


def _module_source(wrapped: Any, casting: Casting, merge_adapters: bool) -> Source:
    from pulse_rl._model import adapters, modules

    model = modules.unwrap(wrapped)
    if adapters.has_adapter(model) and not merge_adapters:
        named = {name: casting.of_tensor(w) for name, w in adapters.adapter_weights(model).items()}
        files = {"adapter_config.json": adapters.adapter_config(model)}
        # PEFT loads no aliases, so tied adapter weights are stored under each name.
        return Source(list(named.values()), files=files, stem="adapter_model")
    return _saved_source(*_served_weights(wrapped, casting))


def _served_weights(wrapped: Any, casting: Casting) -> tuple[Any, dict[str, Weight]]:
    """The bare model and its weights, with their casts and with any adapter merged."""
    from pulse_rl._model import adapters, modules

    model = modules.unwrap(wrapped)
    if adapters.has_adapter(model):
        weights = adapters.merged_weights(model)
        model = modules.unwrap(adapters.base_model(model))
    else:
        weights = modules.module_weights(wrapped)
    return model, casting.of_module(weights, model)


def _saved_source(model: Any, weights: dict[str, Weight]) -> Source:
    from pulse_rl._model.saved_layout import SavedLayout, declared_ties, is_transformers_model

    stored, aliases = split_ties(SavedLayout(model, weights).convert(weights), declared_ties(model))
    files = transformers_files(model) if is_transformers_model(model) else {}
    return Source(stored, aliases, files, dtype=main_dtype(stored))


def _exported_source(weights: Any, like: Any, casting: Casting, merge_adapters: bool) -> Source:
    if not is_module(like) or is_module(weights):
        raise InvalidArgumentError("like= takes the module that a state dict or iterator is from")
    from pulse_rl._model import adapters, modules
    from pulse_rl._model.exported import exported_weights
    from pulse_rl._model.saved_layout import SavedLayout

    if adapters.has_adapter(modules.unwrap(like)) and not merge_adapters:
        raise UnsupportedError("like= takes a PEFT model only with merge_adapters=True")
    model, own = _served_weights(like, casting)
    pairs = bare_pairs(weights) if is_one_pass(weights) else bare_state(weights).items()
    source = _saved_source(model, own)
    source.weights = exported_weights(_when_ready(pairs), own, SavedLayout(model, own))
    return source
