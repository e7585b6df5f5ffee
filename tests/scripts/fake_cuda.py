"""A CUDA device on the CPU, with the semantics that a training loop can get wrong.

Every tensor counts as a device tensor, unless it came from NumPy, was pinned or was copied to the host. Reading a
device tensor waits for the queued updates, and each such wait is recorded. Graphs are captured without torch.compile.
"""

import importlib
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import torch
from fake_cuda_graphs import Graph


class Device(str):
    """PyTorch takes it for the CPU, and a script for a GPU."""

    type = "cuda"


def mark_as_host(tensor):
    tensor.untyped_storage().is_host = True
    return tensor


def is_on_device(tensor):
    return not hasattr(tensor.untyped_storage(), "is_host")


class FakeCuda:
    def __init__(self):
        self.graphs = []
        self.queued_updates = 0
        self.waits = []  # the number of queued updates that each one waited for

    def make_graph(self):
        self.graphs.append(Graph())
        return self.graphs[-1]

    def synchronize(self):
        if self.queued_updates:
            self.waits.append(self.queued_updates)
        self.queued_updates = 0

    def patch_tensors(self, monkeypatch):
        to, empty, from_numpy = torch.Tensor.to, torch.empty, torch.from_numpy

        def move(tensor, *args, **options):
            if args and isinstance(args[0], Device):
                return tensor if is_on_device(tensor) else tensor.clone()
            if args and isinstance(args[0], str) and is_on_device(tensor):
                self.synchronize()
                return mark_as_host(tensor.clone())
            result = to(tensor, *args, **options)
            return result if is_on_device(tensor) else mark_as_host(result)

        def allocate(*args, pin_memory=False, **options):
            return mark_as_host(empty(*args, **options)) if pin_memory else empty(*args, **options)

        def patch_read(name):
            method = getattr(torch.Tensor, name)

            def read(tensor, *args, **options):
                if is_on_device(tensor):
                    self.synchronize()
                return method(tensor, *args, **options)

            monkeypatch.setattr(torch.Tensor, name, read)

        for name in "item", "tolist", "numpy", "__bool__", "__float__", "__int__":
            patch_read(name)
        monkeypatch.setattr(torch.Tensor, "to", move)
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu"))
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, non_blocking: tensor.clone())
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_on_device))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(torch, "from_numpy", lambda array: mark_as_host(from_numpy(array)))


def allow_capturable_optimizers(monkeypatch):
    for name in "adam", "rmsprop":
        module = importlib.import_module(f"torch.optim.{name}")
        monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    monkeypatch.setattr(torch.optim, "RMSprop", partial(module.RMSprop, foreach=True))  # the default on a GPU


def install_fake_cuda(monkeypatch, script):
    """Run the script on a fake GPU, whatever its --cuda. With --compile it captures graphs."""
    cuda, configure_device, update_network = FakeCuda(), script.configure_device, script.Agent.update_network

    def count_update(*args):
        update_network(*args)
        cuda.queued_updates += 1

    def configure_fake_device(args):
        return Device("cpu"), configure_device(replace(args, cuda=False))[1]

    cuda.patch_tensors(monkeypatch)
    allow_capturable_optimizers(monkeypatch)
    monkeypatch.setattr(script, "configure_device", configure_fake_device)
    monkeypatch.setattr(script, "get_stream", Mock())
    monkeypatch.setattr(script.Agent, "update_network", count_update)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", cuda.make_graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    return cuda
