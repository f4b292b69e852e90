# Overlay: the deep head, on tokens from inside the encoder. It is the most accurate method on CLIP.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.DeepHead}
