# Overlay: the encoder is ViT-B/16, trained on ImageNet-21k. It has no text.
model:
  encoder:
    class_path: cl_lightning.encoders.Encoder
    init_args: {model: vit_base_patch16_224.augreg_in21k, pretrained: null, image_size: null, precision: auto, normalise: true, merge_from: null}
