# Inf-SSM on Caltech-256: 10 tasks of 25 classes.
extends: base/vim_caltech256.yaml
data: {increment: 25}
mechanisms:
  inf_ssm: {weight: 2.5e+6}
