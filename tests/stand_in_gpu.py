"""A pretend GPU, which computes on the CPU and refuses what CUDA would: mixing the two devices."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)

_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}


def _is_there(value):
    return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "is_there")


def _put(value):
    for leaf in tree_leaves(list(value) if isinstance(value, tuple) else value):
        if isinstance(leaf, torch.Tensor):
            leaf.untyped_storage().is_there = True
    return value


class StandInGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if torch.compiler.is_exporting() or name == "_parse_to":
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = any(map(_is_there, tensors))
        if func == torch.Tensor.device.__get__:
            return GPU if there else func(*args)
        if name in ("to", "cpu"):
            return self._moved(func, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        elif there and name in ("numpy", "__array__"):
            raise TypeError("a tensor on the GPU can't become a NumPy array")
        elif name in ("__getitem__", "__setitem__"):  # indices may be on the CPU
            there = _is_there(args[0])
            self._require_one_device(name, [args[0], *args[2:]])
            if not there and any(_is_there(t) and t.ndim for t in tensors):
                raise RuntimeError("a tensor on the CPU can't take indices from the GPU")
        elif name in _MAY_MIX:
            there = name != "__set__" and _is_there(args[0])
        else:
            self._require_one_device(name, tensors)
        result = func(*args, **kwargs)
        return _put(result) if there else result

    def _moved(self, func, tensor, args, kwargs):
        target = args[0] if args else kwargs.get("device")
        if func.__name__ == "cpu" or isinstance(target, torch.Tensor):
            there = _is_there(target)
        elif isinstance(target, torch.device | str):
            there, args = torch.device(target).type == "cuda", ("cpu", *args[1:]) if args else ()
            kwargs.pop("device", None)
        else:
            there = _is_there(tensor)
        result = func(tensor, *args, **kwargs)
        result = result if there == _is_there(tensor) else result.clone()
        return _put(result) if there else result

    def _require_one_device(self, name, values):
        places = {_is_there(v) for v in values if isinstance(v, torch.Tensor) and v.ndim}
        if len(places) > 1:
            raise RuntimeError(f"{name} got tensors on both the CPU and the GPU")
