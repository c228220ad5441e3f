"""Stands in for a GPU on a machine that has none: it computes on the CPU, and keeps CUDA's rules."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

GPU = torch.device("cuda", 0)
CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
AS_THE_FIRST = {"expand_as", "view_as"}
READING_BACK = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def names_a_device(value):
    return isinstance(value, str | torch.device)


class MockGPU(TorchFunctionMode):
    """Marks the storages that would be on the GPU, and refuses to mix them with others."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = tensors_in((*args, *kwargs.values()))
        placed = [is_on_gpu(x) for x in tensors]
        if name == "__get__" and placed[0]:
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name in CROSSING:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and placed[0]:
            raise TypeError("NumPy cannot read a tensor on the GPU.")
        if name in ("to", "cpu"):
            return self._moved(name, *args, **kwargs)
        on_gpu = placed[0] if name in AS_THE_FIRST or name.startswith("new_") else any(placed)
        if name in ("__getitem__", "__setitem__"):  # An index or a value may be on the CPU.
            is_mixed = not placed[0] and any(map(is_on_gpu, tensors_in(args[1])))
            on_gpu = placed[0]
        else:
            is_mixed = on_gpu and any(not is_on_gpu(x) and x.dim() for x in tensors)
        if is_mixed and name not in (*AS_THE_FIRST, "__deepcopy__"):
            raise RuntimeError(f"{name} got tensors on two devices.")
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if on_gpu and kwargs.get("generator"):
            raise RuntimeError(f"{name} got a generator of the CPU.")
        return self._marked(function(*args, **kwargs), on_gpu)

    def _moved(self, name, tensor, *args, **kwargs):
        first = kwargs.pop("device", "cpu" if name == "cpu" else args[0] if args else None)
        if isinstance(first, torch.Tensor):
            on_gpu, dtype = is_on_gpu(first), first.dtype
        else:
            on_gpu = (
                torch.device(first).type == "cuda" if names_a_device(first) else is_on_gpu(tensor)
            )
            dtypes = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
            dtype = dtypes[0] if dtypes else tensor.dtype
        return self._marked(tensor.to(dtype, copy=on_gpu != is_on_gpu(tensor)), on_gpu)

    def _marked(self, result, on_gpu):
        for tensor in tensors_in(result) if on_gpu else ():
            tensor.untyped_storage().is_on_gpu = True
        return result


class MockGraph(TorchDispatchMode):
    """Records operations as a CUDA graph does, and refuses those that would wait for the host."""

    def __init__(self):
        super().__init__()
        self.calls, self.has_just_run = [], True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        has_mask = name.startswith("index") and any(
            x.dtype == torch.bool for x in tensors_in(args[1])
        )
        if name in READING_BACK or has_mask or (name == "lift_fresh" and args[0].dim()):
            raise RuntimeError(f"{name} cannot be recorded.")
        result = operation(*args, **kwargs)
        self.calls.append((operation, args, kwargs, result))
        return result

    def replay(self):
        calls, self.has_just_run = [] if self.has_just_run else self.calls, False
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for operation, args, kwargs, result in calls:
                results = tensors_in(result), tensors_in(operation(*args, **kwargs))
                for old, new in zip(*results, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []
