"""A second device for machines without a GPU. It computes on the CPU, and refuses what CUDA or Apple's MPS would.

`install` cannot be undone, so call it in a process of its own. As a script, this is the command line on that device:

    python tests/simulated_device.py fit --config digits.yaml
"""

import contextlib
from functools import partial

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch

NAME = "simulated"
CPU = torch.device("cpu")
aten = torch.ops.aten

COPIES = {aten.copy_, aten._to_copy, aten._copy_from, aten._has_compatible_shallow_copy_type}
# These take their list of indices from the CPU too. `index_select`, `gather` and their kind do not.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Beside pointwise operations, these read a CPU tensor without dimensions as a number.
FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_}
# PyTorch builds the other factories from the first two. It would build the rest by resizing an empty tensor.
FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default, aten.eye.default, aten.eye.m]
FACTORIES += [aten.arange.default, aten.arange.start, aten.arange.start_step]


class DeviceError(RuntimeError):
    """An operation that works on the CPU, and would fail on a real accelerator."""


class DeviceTensor(torch.Tensor):
    """Claims to be on the device, and keeps its numbers in the CPU tensor `cpu_data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise DeviceError(f"A {values.dtype} tensor is on the device, and MPS has no such type.")
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=torch.device(NAME, 0))
        tensor.cpu_data = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **kwargs or {})

    # The methods below read a tensor's memory without the dispatcher.

    def __repr__(self):
        return f"DeviceTensor({self.cpu_data})"

    def tolist(self):
        return self.cpu_data.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise DeviceError("A tensor on the device is converted to NumPy.")
        return self.cpu_data.numpy(force=True)

    def __reduce_ex__(self, protocol):
        """Checkpoints are read onto the CPU in any case."""
        return self.cpu_data.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


def _tensors_in(arguments):
    for each in arguments:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from _tensors_in(each)


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def _on_cpu(value):
    if isinstance(value, DeviceTensor):
        return value.cpu_data
    return CPU if isinstance(value, torch.device) else value


def _check(operation, args, kwargs):
    """Refuse a mix of devices, apart from the few that CUDA allows."""
    kind = operation.overloadpacket
    if kind in COPIES:
        return
    if (generator := kwargs.get("generator")) is not None:
        raise DeviceError(f"{operation} draws on the device with a generator of the {generator.device}.")
    operands = [args[0], *args[2:]] if kind in INDEXING else [*args, *kwargs.values()]
    strays = [x for x in _tensors_in(operands) if not isinstance(x, DeviceTensor)]
    if kind in INDEXING or kind in FILLS or torch.Tag.pointwise in operation.tags:
        target = kwargs.get("out", args[0] if operation._schema.is_mutable or kind in INDEXING else None)
        strays = [x for x in strays if x.ndim or x is target]
    if strays:
        raise DeviceError(f"{operation} mixes the device with a CPU tensor of the shape {tuple(strays[0].shape)}.")


def _compute(operation, *args, **kwargs):
    """Run an operation that involves the device."""
    if operation.overloadpacket is aten.to or operation.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return operation.decompose(*args, **kwargs)  # inference mode hands these over whole
    _check(operation, args, kwargs)
    is_leaving = kwargs.get("device") == CPU
    # A view of a normal tensor is a normal tensor, even in inference mode.
    with torch.inference_mode(args[0].is_inference()) if operation.is_view else contextlib.nullcontext():
        result = operation(*_mapped(_on_cpu, args), **{key: _mapped(_on_cpu, x) for key, x in kwargs.items()})
    written = {id(_on_cpu(x)): x for x in _tensors_in([args, [*kwargs.values()]]) if operation._schema.is_mutable}

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (tensor := written.get(id(value))) is None:
            return DeviceTensor(value)
        if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):  # as after `squeeze_`
            with no_dispatch():
                tensor.as_strided_(value.shape, value.stride(), value.storage_offset())
        return tensor

    return result if is_leaving else _mapped(on_device, result)


def _copy(source, target, non_blocking=False):
    _on_cpu(target).copy_(_on_cpu(source))
    return target


def _quantile(x, *args, **kwargs):
    """PyTorch's own takes its ranks in float64 on every device but MPS, which is no fault of the caller's."""
    return torch.quantile(x.cpu(), *args, **kwargs).to(x.device)


class DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


class SimulatedAccelerator(Accelerator):
    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    @staticmethod
    def name():
        return NAME

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def parse_devices(devices):
        return 1

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)]


class SimulatedStrategy(SingleDeviceStrategy):
    def teardown(self):
        """Move the model back to the CPU by making new parameters. The last loss's graph prevents a swap."""
        torch.__future__.set_swap_module_params_on_conversion(False)
        super().teardown()
        torch.__future__.set_swap_module_params_on_conversion(True)


def _tell_lightning():
    """Lightning would leave the model on the CPU for any accelerator that is not one of its own."""
    usual = _AcceleratorConnector._choose_strategy

    def choose_strategy(connector):
        is_ours = isinstance(connector.accelerator, SimulatedAccelerator)
        return SimulatedStrategy(torch.device(NAME, 0)) if is_ours else usual(connector)

    AcceleratorRegistry.register(NAME, SimulatedAccelerator)
    _AcceleratorConnector._choose_auto_accelerator = staticmethod(lambda: NAME)
    _AcceleratorConnector._choose_strategy = choose_strategy


_kernels = torch.library.Library("aten", "IMPL")  # which stay registered as long as this object lives


def install():
    """Make it this process's accelerator. As with a GPU, it is the default, and `cpu` can still be asked for."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
    torch.autograd.set_multithreading_enabled(False)  # autograd has no thread for this device
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that a parameter stays one object, as on CUDA
    for factory in FACTORIES:
        _kernels.impl(factory, partial(_compute, factory), "PrivateUse1")
    _kernels.impl(aten._copy_from.default, _copy, "PrivateUse1")
    _kernels.impl(aten.quantile.scalar, _quantile, "AutogradPrivateUse1")
    _tell_lightning()
    return torch.device(NAME, 0)


if __name__ == "__main__":
    from cl_lightning.cli import main

    install()
    main()
