# Overlay: the deep head, on tokens from inside CLIP. It is the most accurate method here.
extends: zero_shot.yaml
mechanisms:
  deep_head: {class_path: cl_lightning.callbacks.DeepHead}
