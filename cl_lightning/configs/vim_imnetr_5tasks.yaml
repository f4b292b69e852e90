# Inf-SSM on ImageNet-R: 5 tasks of 40 classes.
extends: base/vim_imnetr.yaml
data: {increment: 40}
mechanisms:
  inf_ssm: {weight: 1.0e+6}
