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
  class_path: cl_lightning.clip.ClipModule
  init_args:
    encoder:
      class_path: cl_lightning.clip.ClipEncoder
      init_args:
        model: ViT-B-16-quickgelu
        pretrained: openai
        image_size: null
        precision: auto
    prompt: a good photo of a {name}.
    alphas:
    - 1.0
    - 0.0
    - 0.0
    random_start: false
    logit_scale: 100.0
    lr: 0.001
    hierarchical_lr: 0.01
    milestones:
    - 4
    - 10
    epochs: 3
    extra_epochs: 0
data:
  root: features
  benchmark: null
  base_classes: 0
  increment: 2
  class_order: null
  batch_size: 16
  images_per_class: null
  test_share: 0.2
  split_file: null
  validation_share: null
  selection_share: null
  workers: null
mechanisms:
  replay: null
  prior: null
  fusion: null
  hlm: null
  sparse: null
  centre: null
  deep_head:
    class_path: cl_lightning.callbacks.DeepHead
    init_args:
      tokens:
      - class_10
      - class_11
      - class_12
      - centre_7
      - centre_9
      - centre_11
      - mean_8
      - mean_10
      rank: 64
      shrinkage: 0.7
      learn_held_out: false
