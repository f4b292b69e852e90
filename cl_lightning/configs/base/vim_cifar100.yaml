extends: vim.yaml
data: {benchmark: cifar100}
model: {lr: 1.0e-5, warmup_lr: 1.0e-6, min_lr: 1.0e-7, lr_scale: 0.5}
mechanisms:
  inf_ssm: {kind: trace}
