# Inf-SSM on CIFAR-100: 10 tasks of 10 classes.
extends: base/vim_cifar100.yaml
data: {increment: 10}
mechanisms:
  inf_ssm: {weight: 3.0e+4}
