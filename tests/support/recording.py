"""A CUDA graph's behaviour without a GPU: the kernels of one run, replayed on the same tensors.

As in a real capture, every Python value is frozen, and reading a value back to the host is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_READS = {"aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", "aten::nonzero"}


class Recording(TorchDispatchMode):
    active = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.name() in _READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*arguments, **keywords or {})
        given = {_address(each) for each in _tensors((arguments, keywords))}
        fresh = {at: one for at, one in enumerate(_tensors(result)) if _address(one) not in given}
        if operator._schema.is_mutable or (fresh and "empty" not in operator.name()):
            self.steps.append((lambda: operator(*arguments, **keywords or {}), fresh))
        return result

    def replay(self):
        for step, fresh in self.steps:
            made = step()
            for at, kept in fresh.items():
                kept.copy_(_tensors(made)[at])


def _tensors(tree):
    if torch.is_tensor(tree):
        return [tree]
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def capture(work):
    """In the place of `CudaCapture`."""
    recording = Recording.active = Recording()
    try:
        with recording:
            result = work()
    finally:
        Recording.active = None

    def replay():
        recording.replay()
        return result

    return replay


def record_launch(name, kernel, grid, *arguments, **constants):
    """For `intercept_launches`, so that a capture holds OpenAI Triton's kernels too."""

    def launch():
        with _disable_current_modes():
            kernel[grid](*arguments, **constants)

    launch()
    if Recording.active:
        Recording.active.steps.append((launch, {}))
