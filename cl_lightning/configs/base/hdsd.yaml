# HDSD. docs/hdsd.md lists where these settings depart from the paper, and why.
model:
  class_path: cl_lightning.clip.ClipModule
  init_args:
    encoder:
      class_path: cl_lightning.encoders.Encoder
      init_args: {model: ViT-B-16-quickgelu}
mechanisms:
  replay: {class_path: cl_lightning.callbacks.GaussianReplay}
  prior: {class_path: cl_lightning.callbacks.PriorCorrection}
  fusion: {class_path: cl_lightning.callbacks.GfmFusion}
  hlm: {class_path: cl_lightning.callbacks.Hlm}
  sparse: {class_path: cl_lightning.callbacks.SparseLoss}
  centre: {class_path: cl_lightning.callbacks.CentreLoss}
