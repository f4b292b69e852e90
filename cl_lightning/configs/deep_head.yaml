# Overlay: the deep head, on tokens from inside the encoder.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.DeepHead}
