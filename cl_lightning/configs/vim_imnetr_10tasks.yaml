# Inf-SSM on ImageNet-R: 10 tasks of 20 classes.
extends: base/vim_imnetr.yaml
data: {increment: 20}
mechanisms:
  inf_ssm: {weight: 2.5e+5}
