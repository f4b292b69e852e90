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
  min_epochs: null
  min_steps: null
  limit_predict_batches: null
  log_every_n_steps: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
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
      scoring_crop: 0.7
    lr: 0.05
    lr_scale: 1.0
    warmup_lr: 1.0e-05
    min_lr: 0.0
    warmup_epochs: 0.2
    lr_by_step: true
    weight_decay: 0.0
    epochs: 2
    scan: null
data:
  root: null
  benchmark: digits
  base_classes: 0
  increment: 5
  class_order: natural
  batch_size: 32
  images_per_class: 5
  test_share: 0.2
  split_file: null
  validation_share: null
  selection_share: null
  workers: null
  duplicates: scenes
  framing: whole
  skip_unreadable: false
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
