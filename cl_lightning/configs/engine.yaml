# Overlay: ENGINE, which adds linear maps to CLIP. Pass its class descriptions as --model.head.descriptions.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.Engine}
