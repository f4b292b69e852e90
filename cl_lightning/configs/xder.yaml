# Overlay for Vim: X-DER, with exemplars.
extends: seq.yaml
model:
  augmentation: {mixup: 0, cutmix: 0}  # its constraint needs one true class an image
mechanisms:
  xder: {class_path: cl_lightning.callbacks.XDer}
