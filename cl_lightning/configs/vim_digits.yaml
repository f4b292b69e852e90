# Inf-SSM on scikit-learn's digits: a tiny Vim learns 5 tasks of 2 classes, with no download.
extends: base/vim_small_images.yaml
data: {benchmark: digits, increment: 2, batch_size: 32}
model:
  width: 64
  depth: 4
  patch_size: 4
  image_size: 8
  epochs: 10
  lr: 0.001
  lr_scale: 1
  augmentation: {flip: 0}
mechanisms:
  inf_ssm: {weight: 1.0e+6}
