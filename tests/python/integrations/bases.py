"""For the tests that an adapter's `base` reaches its publisher."""

from pathlib import Path

from .policy import save_checkpoint


def base_options(folder, weights):
    """For both ends of an adapter."""
    return dict.fromkeys(("base", "seed"), str(save_checkpoint(folder / "start", weights)))


def holds_no_copy(stream, weights):
    stored = sum(file.stat().st_size for file in Path(stream).rglob("*") if file.is_file())
    return 0 < stored < sum(tensor.nbytes for tensor in weights.values()) / 4
