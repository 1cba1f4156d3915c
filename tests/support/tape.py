"""Imitates a CUDA graph on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """Records operations on fixed memory, as a CUDA graph does. A capture leaves that memory as it was."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten.append((value, value.clone()))
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.untyped_storage().copy_(new.untyped_storage())
                elif isinstance(new, torch.ScriptObject):  # A collective returns before it has finished.
                    torch.distributed.Work.unbox(new).wait()

    @classmethod
    def capture(cls, step):
        with cls() as tape:
            results = step()
        with torch.inference_mode():
            for tensor, before in reversed(tape.overwritten):
                tensor.copy_(before)
        return tape.replay, results
