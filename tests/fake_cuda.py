"""A CUDA device on the CPU, with the semantics that a training loop can get wrong.

Every tensor counts as a device tensor, unless it came from NumPy, was pinned or was copied to the host. A non-blocking
copy to the host holds NaN, and raises when read, until the host has waited for it. Each wait is recorded.
"""

import functools
import importlib
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

import torch
from fake_cuda_graphs import Graph


class Device(str):
    """PyTorch takes it for the CPU, and a script for a GPU."""

    type = "cuda"


class Wait(NamedTuple):
    completed_updates: int  # updates that the host waited for
    queued_updates: int  # updates behind those, which keep the device busy meanwhile


def mark_as_host(tensor):
    tensor.untyped_storage().is_host = True
    return tensor


def is_on_device(tensor):
    return not hasattr(tensor.untyped_storage(), "is_host")


class FakeCuda:
    def __init__(self):
        self.graphs = []
        self.waits = []
        self.update_count = self.completed_updates = 0
        self.pending_copies = []  # (host tensor, values)

    def make_graph(self):
        self.graphs.append(Graph())
        return self.graphs[-1]

    def record_event(self):
        return SimpleNamespace(synchronize=functools.partial(self.wait, self.update_count, list(self.pending_copies)))

    def synchronize(self):
        self.record_event().synchronize()

    def wait(self, update_count, copies):
        if update_count > self.completed_updates:
            self.completed_updates = update_count
            self.waits.append(Wait(update_count, self.update_count - update_count))
        for host_tensor, values in copies:
            host_tensor.copy_(values)
            host_tensor.untyped_storage().is_pending = False
        self.pending_copies = [copy for copy in self.pending_copies if copy[0].untyped_storage().is_pending]

    def copy_to_host(self, tensor, non_blocking=False):
        if not non_blocking:
            self.synchronize()
            return mark_as_host(tensor.clone())
        host_tensor = mark_as_host(torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -1))
        host_tensor.untyped_storage().is_pending = True
        self.pending_copies.append((host_tensor, tensor.clone()))
        return host_tensor

    def patch_tensors(self, monkeypatch):
        to, empty, from_numpy = torch.Tensor.to, torch.empty, torch.from_numpy

        def move(tensor, *args, **options):
            if args and isinstance(args[0], Device):
                return tensor if is_on_device(tensor) else tensor.clone()
            if args and isinstance(args[0], str) and is_on_device(tensor):
                return self.copy_to_host(tensor, options.get("non_blocking", False))
            result = to(tensor, *args, **options)
            return result if is_on_device(tensor) else mark_as_host(result)

        def allocate(*args, pin_memory=False, **options):
            return mark_as_host(empty(*args, **options)) if pin_memory else empty(*args, **options)

        def patch_read(name):
            method = getattr(torch.Tensor, name)

            def read(tensor, *args, **options):
                assert not getattr(tensor.untyped_storage(), "is_pending", False), "read a copy without waiting for it"
                if is_on_device(tensor):
                    self.synchronize()
                return method(tensor, *args, **options)

            monkeypatch.setattr(torch.Tensor, name, read)

        for name in "item", "tolist", "numpy", "__bool__", "__float__", "__int__":
            patch_read(name)
        monkeypatch.setattr(torch.Tensor, "to", move)
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu"))
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_on_device))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch, "from_numpy", lambda array: mark_as_host(from_numpy(array)))


def install_fake_cuda(monkeypatch, script):
    """Run the script on a fake GPU, whatever its --cuda. With --compile it captures graphs."""
    cuda, configure_device, update_network = FakeCuda(), script.configure_device, script.Agent.update_network

    def count_update(*args):
        cuda.update_count += 1
        update_network(*args)

    def configure_fake_device(args):
        return Device("cpu"), configure_device(replace(args, cuda=False))[1]

    cuda.patch_tensors(monkeypatch)
    monkeypatch.setattr(script, "configure_device", configure_fake_device)
    monkeypatch.setattr(script.Agent, "update_network", count_update)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", cuda.make_graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    monkeypatch.setattr(torch.cuda, "synchronize", cuda.synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock(return_value=Mock(record_event=cuda.record_event)))
    rmsprop = importlib.import_module("torch.optim.rmsprop")  # use its GPU implementation
    monkeypatch.setattr(rmsprop, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    monkeypatch.setattr(torch.optim, "RMSprop", functools.partial(rmsprop.RMSprop, foreach=True))
    return cuda
