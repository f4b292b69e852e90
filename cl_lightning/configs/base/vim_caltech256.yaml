extends: vim.yaml
data: {benchmark: caltech256}
model: {lr: 1.0e-4, warmup_lr: 1.0e-5, min_lr: 1.0e-5, lr_scale: 0.5}
mechanisms:
  inf_ssm: {kind: trace}
