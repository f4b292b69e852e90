# A small Vim from random weights. It has few epochs, so its rate changes by step and it has little augmentation.
extends: vim.yaml
data: {selection_share: null}
model:
  pretrained: null
  lr_by_step: true
  warmup_epochs: 0.2
  min_lr: 0
  weight_decay: 0
  augmentation: {least_crop: 1, policy: null, erasing: 0, cutmix: 0, scoring_crop: 1}
mechanisms:
  best_epoch: null
