# Overlay: RAPF (arXiv 2407.14143), the method that HDSD builds on.
model: {alphas: [0, 1, 0], random_start: true, lr: 0.001, milestones: [4, 10], epochs: 15, extra_epochs: 0}
mechanisms:
  replay: {samples: 2000, run_length: 20}
  fusion:
    class_path: cl_lightning.callbacks.RapfFusion
    init_args: {offset: 0.6}
  hard_pairs:
    class_path: cl_lightning.callbacks.HardPairs
    init_args: {distance: 0.55, samples: 40}
  prior: null
  hlm: null
  sparse: null
  centre: null
for_benchmark:
  imagenet100:
    mechanisms:
      replay: {run_length: 10}
      fusion: {offset: 0.5}
      hard_pairs: {distance: 0.65, samples: 20}
  imagenet_r:
    mechanisms:
      replay: {run_length: 10}
      fusion: {offset: 0.7}
      hard_pairs: {distance: 0.65, samples: 20}
