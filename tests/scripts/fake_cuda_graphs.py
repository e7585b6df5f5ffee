"""torch.cuda.CUDAGraph's semantics on the CPU.

Capture records each operation with the tensors that it touched, and has no other effect. A replay repeats the
operations on those tensors. So Python values are frozen, a replaced tensor goes stale, random numbers are resampled,
and reading a value during capture is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HOST_READS = aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal


def get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.originals = {}  # of each storage, from before its first use in the capture
        self.replay_count = 0

    def __enter__(self):
        self.random_state = torch.get_rng_state()
        return super().__enter__()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.overloadpacket in HOST_READS:
            raise RuntimeError(f"{operation} reads a value to the host during capture")
        for storage in (tensor.untyped_storage() for tensor in get_tensors((args, kwargs))):
            if storage.data_ptr() not in self.originals:
                self.originals[storage.data_ptr()] = storage, storage.clone()
        result = operation(*args, **kwargs)
        if operation.namespace == "aten" and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.operations.append((operation, args, kwargs, get_tensors(result)))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        torch.set_rng_state(self.random_state)
        for storage, original in self.originals.values():
            storage.copy_(original)
        self.originals.clear()

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        with torch._C._AutoDispatchBelowADInplaceOrView():  # a real replay is unknown to autograd's version counters
            for operation, args, kwargs, results in self.operations:
                for captured, new in zip(results, get_tensors(operation(*args, **kwargs)), strict=False):
                    if captured.data_ptr() != new.data_ptr():
                        captured.copy_(new)
