# Inf-SSM on CIFAR-100 in minutes on a CPU: a very small Vim learns 5 tasks of 20 classes from random weights.
extends: base/vim_small_images.yaml
data: {benchmark: cifar100, increment: 20, batch_size: 64}
model:
  width: 64
  depth: 8
  states: 8
  patch_size: 16
  image_size: 32
  epochs: 3
  lr: 0.003
  lr_scale: 0.85
