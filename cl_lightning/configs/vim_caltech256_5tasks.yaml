# Inf-SSM on Caltech-256: 5 tasks of 50 classes.
extends: base/vim_caltech256.yaml
data: {increment: 50}
mechanisms:
  inf_ssm: {weight: 2.5e+6}
