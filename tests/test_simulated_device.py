"""The simulated device must refuse what a real one does, or the tests on it show nothing."""

from functools import partial

import processes

# `x` and `rows` are on the device, and `cpu` and `cpu_rows` are their copies on the CPU.
REFUSED = [
    "x + cpu",
    "x @ cpu",
    "torch.cat([x, cpu])",
    "torch.stack([x.sum(), cpu.sum()])",
    "x.index_select(0, cpu_rows)",
    "x.gather(0, cpu_rows[None])",
    "F.cross_entropy(x, cpu_rows)",
    "cpu[rows]",
    "x[rows] = cpu",
    "cpu.sum().add_(x.sum())",
    "x.numpy()",
    "numpy.asarray(x)",
    "torch.randn(2, device=x.device, generator=torch.Generator())",
    "x.double()",
    "cpu.double().to(x.device)",
    "x.sum(dtype=torch.float64)",
    "torch.tensor(numpy.ones(2), device=x.device)",
    "with torch.inference_mode(): F.linear(x, cpu)",
    "with torch.inference_mode(): x.double()",
]
ALLOWED = [
    "x * cpu.sum()",
    "x * cpu.double().sum()",
    "x[cpu_rows]",
    "x[cpu_rows] = x.clone()",
    "x[0] = cpu[0]",
    "x.masked_fill(x > 0, cpu.sum())",
    "x.quantile(0.5)",
    "cpu.copy_(x)",
    "x.cpu().double().numpy()",
    "x.tolist(), x.sum().item()",
    "torch.eye(2, device=x.device) + torch.arange(2, device=x.device)",
]
SCRIPT = """
import numpy, torch, torch.nn.functional as F, simulated_device

device = simulated_device.install()
cpu, cpu_rows = torch.randn(2, 2), torch.tensor([1, 0])
x, rows = cpu.to(device), cpu_rows.to(device)
for line in lines:
    try:
        exec(line)
    except simulated_device.DeviceError:
        print(line)
"""


def test_it_refuses_mixed_devices_and_float64_and_nothing_else():
    (ended,) = processes.succeed(partial(exec, SCRIPT, {"lines": REFUSED + ALLOWED}))
    assert ended.out.splitlines() == REFUSED
