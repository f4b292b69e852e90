# Overlay for Vim: Inf-SSM+, which also holds B.
extends: inf_ssm.yaml
mechanisms:
  inf_ssm: {b_weight: 100}
