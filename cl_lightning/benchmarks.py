"""The names of the benchmarks, where configs can be checked against them without importing PyTorch."""

from typing import Literal

BenchmarkName = Literal["cifar100", "imagenet100", "imagenet_r", "caltech256", "digits"]
