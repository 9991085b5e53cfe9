"""Stands in for SGLang's compiled kernels, of which PyPI has no CPU build.

SGLang imports many of them by name, and on a CPU without AMX runs PyTorch code in their place.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args, **_kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return missing
