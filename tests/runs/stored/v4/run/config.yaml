# The resolved settings of this run.
seed_everything: 0
trainer:
  accelerator: auto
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
  class_path: cl_lightning.frozen.FrozenModule
  init_args:
    encoder:
      class_path: cl_lightning.encoders.Encoder
      init_args:
        model: ViT-B-16-quickgelu
        pretrained: null
        image_size: null
        precision: auto
    head:
      class_path: cl_lightning.heads.RanPac
      init_args:
        random_features: 20
        ridge: null
        scale: 10.0
    prompt: a good photo of a {name}.
    logit_scale: 100.0
    learn_held_out: false
data:
  root: features
  benchmark: null
  base_classes: 0
  increment: 2
  class_order: null
  batch_size: 100
  images_per_class: null
  test_share: 0.2
  split_file: null
  validation_share: null
  selection_share: null
  workers: null
  duplicates: null
  framing: null
  skip_unreadable: false
mechanisms:
  replay: null
  prior: null
  fusion: null
  hlm: null
  sparse: null
  centre: null
