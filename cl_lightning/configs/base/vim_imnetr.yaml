extends: vim.yaml
data: {benchmark: imagenet_r}
model: {lr: 5.0e-4, warmup_lr: 1.0e-4, min_lr: 1.0e-5, lr_scale: 0.25}
mechanisms:
  inf_ssm: {kind: trace}
