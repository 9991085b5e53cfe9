"""What the adapters for transformers and TRL share."""

import inspect
from typing import Any

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._publish.publisher import Publisher
from pulse_rl._records import PathLike


class PublisherRecipe:
    """A publisher's arguments, kept until training begins."""

    def __init__(self, stream: PathLike, options: dict[str, Any]) -> None:
        try:
            inspect.signature(Publisher).bind(stream, **options)
        except TypeError as error:
            raise InvalidArgumentError(f"the publisher's options are wrong: {error}") from None
        self._stream = stream
        self._options = options

    def open(self, tokenizer: object, **defaults: Any) -> Publisher:
        """The trainer's tokenizer is published too; the user's files win over its own."""
        options = defaults | self._options
        files = options.pop("side_files", ())
        given = list(files) if isinstance(files, list | tuple) else [files]
        own: list[Any] = [tokenizer] if hasattr(tokenizer, "save_pretrained") else []
        return Publisher(self._stream, side_files=own + given, **options)
