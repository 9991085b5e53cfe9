"""Finds the checkpoint that an unmodified server started on.

No route of either engine gives a model's tensors under a checkpoint's names, or its sizes. Yet both
load weights that do not fit, and report success.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_rl._errors import CorruptError, InvalidArgumentError
from pulse_rl.integrations._model_folder import find_model


@contextmanager
def reading_model(name: str) -> Iterator[Path]:
    """Gives the model's folder. Refuses the server if that, or reading it in the block, fails."""
    try:
        if (folder := find_model(name)) is None:
            raise FileNotFoundError("it is neither a folder here nor in the Hugging Face cache")
        yield folder
    except (OSError, CorruptError) as error:
        raise InvalidArgumentError(
            f"cannot check that the stream fits the server's model {name}: {error}; give "
            "--server-model a copy of the checkpoint that the server started on"
        ) from None
