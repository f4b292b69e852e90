# The resolved settings of this run.
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: -1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 1
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: cl_lightning.vim.VimModule
  init_args:
    pretrained: null
    width: 8
    depth: 1
    patch_size: 4
    image_size: 8
    states: 4
    augmentation:
      least_crop: 1.0
      flip: 0.0
      policy: null
      erasing: 0.0
      mixup: 0.8
      cutmix: 0.0
      label_smoothing: 0.1
      scoring_crop: 1.0
    lr: 0.001
    lr_scale: 1.0
    warmup_lr: 1.0e-05
    min_lr: 0.0
    warmup_epochs: 0.2
    lr_by_step: true
    weight_decay: 0.0
    epochs: 2
data:
  root: null
  benchmark: digits
  base_classes: 0
  increment: 4
  class_order: natural
  batch_size: 9
  images_per_class: 5
  test_share: 0.2
  split_file: null
  validation_share: null
  selection_share: null
  workers: null
mechanisms:
  best_epoch: null
  snapshot:
    class_path: cl_lightning.callbacks.Snapshot
  inf_ssm:
    class_path: cl_lightning.callbacks.InfSsm
    init_args:
      weight: 1000000.0
      kind: cosine
      blocks: null
      b_weight: 0.0
