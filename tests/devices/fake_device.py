"""A device called "fake" that computes on the CPU and keeps CUDA's rules, or Apple's.

Importing it takes torch's one PrivateUse1 slot and makes it the current accelerator, so it needs a
process of its own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
NAME = "fake"
FLOAT64 = True  # False: refuse doubles, as MPS does.

waits = []  # The operators so far that would have made the host wait for a CUDA card.

_READ_BY_THE_HOST = {
    *(aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_svd),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_CPU_SCALARS = {aten.masked_fill_, aten.fill_, aten.index_fill, aten._foreach_mul_, *_INDEXING}


class _Module(_DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(NAME, _Module())


class Fake(torch.Tensor):
    @staticmethod
    def __new__(cls, real, device):
        if real.dtype == torch.float64 and not FLOAT64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        with torch.inference_mode(real.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype,
                device=torch.device(NAME, device.index or 0),
            )  # fmt: skip
        self.real_ = real
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))

    def __repr__(self):
        return f"{self.real_!r} on {self.device}"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), copy)

    def untyped_storage(self):
        """transformers looks at it to find tied weights when it saves."""
        return self.real_.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} tensor to numpy. Use Tensor.cpu() first.")
        return self.cpu().numpy(force=True)


def _mapped(function, value):
    """torch's own `tree_map` takes longer than the operators do."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, item) for item in value])
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return value


def _tensors(tree):
    found = []
    _mapped(found.append, tree)
    return found


def _device_of(op, args, kwargs):
    """The device of the result, or the error that CUDA gives."""
    packet, tensors = op.overloadpacket, _tensors((args, kwargs))
    if packet is aten.copy_:
        return args[0].device
    if kwargs.get("device") is not None:
        return kwargs["device"]
    if packet in _INDEXING:  # A device's tensor takes CPU indices, but not the reverse.
        tensors = [args[0], *(i for i in _tensors(args[1]) if not i.is_cpu), *_tensors(args[2:])]
    if torch.Tag.pointwise in op.tags or packet in _TAKE_CPU_SCALARS:
        written = args[0] if op._schema.is_mutable else None
        tensors = [t for t in tensors if t is written or t.ndim or not t.is_cpu]
    devices = {t.device for t in tensors}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {op} got {devices}")
    return devices.pop()


def _makes_the_host_wait(op, args, kwargs, device):
    packet = op.overloadpacket
    if packet in (aten.copy_, aten._to_copy):
        source = args[packet is aten.copy_]
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        return device.type == "cpu" or (source.is_cpu and not is_queued)
    if packet in _INDEXING:  # A mask is counted first, and a host's index is copied first.
        return any(index.dtype == torch.bool or index.is_cpu for index in _tensors(args[1]))
    return packet in _READ_BY_THE_HOST


def _run(op, *args, **kwargs):
    if (
        torch.is_inference_mode_enabled()
        and (out := op.decompose(*args, **kwargs)) is not NotImplemented
    ):
        return out
    device = _device_of(op, args, kwargs)
    if _makes_the_host_wait(op, args, kwargs, device):
        waits.append(op)
    if kwargs.get("generator") is not None and device.type == NAME:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if not FLOAT64 and op is aten._to_copy.default and kwargs.get("dtype") == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype (cast within a copy)")
    real_args, real_kwargs = _mapped(lambda x: getattr(x, "real_", x), (args, kwargs))
    if "device" in kwargs:
        real_kwargs["device"] = torch.device("cpu")
    if op is aten._to_copy.default:
        real_kwargs.pop("pin_memory", None)
    if op is aten.histc.default:  # CUDA's takes integers, and the CPU's does not.
        real_args = (real_args[0].float(), *real_args[1:])
    out = op(*real_args, **real_kwargs)
    if device.type != NAME:
        return out
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        given = {id(t.real_): t for t in _tensors((args, kwargs)) if isinstance(t, Fake)}
        return _mapped(lambda x: given.get(id(x), x), out)
    out = _mapped(lambda x: Fake(x, device), out)
    return return_and_correct_aliasing(op, args, kwargs, out) if op._schema.is_mutable else out


# What starts from nothing, or from a CPU tensor, never meets `__torch_dispatch__`.
_library = torch.library.Library("aten", "IMPL")
for _name in ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step",
              "eye", "eye.m", "linspace", "randperm", "tril_indices", "triu_indices"):  # fmt: skip
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1")
_library.impl(
    "_copy_from",
    lambda src, dst, queued=False: _run(aten.copy_.default, dst, src, queued),
    "PrivateUse1",
)
# Autocast is accepted, and casts nothing.
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
# Accelerate empties the allocator's cache whenever it moves a weight, and this device has none.
torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = lambda: None
