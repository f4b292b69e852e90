# Inf-SSM on CIFAR-100: 5 tasks of 20 classes.
extends: base/vim_cifar100.yaml
data: {increment: 20}
mechanisms:
  inf_ssm: {weight: 2.0e+5}
