# Overlay: BOFA, which trains CLIP's last projection in directions that old classes do not use.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.Bofa}
