# Inf-SSM on pretrained Vim-small, by its authors' protocol. docs/vim.md describes it.
model:
  class_path: cl_lightning.vim.VimModule
data: {batch_size: 128, selection_share: 0.1, class_order: natural}
mechanisms:
  best_epoch: {class_path: cl_lightning.callbacks.BestEpoch}
  snapshot: {class_path: cl_lightning.callbacks.Snapshot}
  inf_ssm: {class_path: cl_lightning.callbacks.InfSsm}
