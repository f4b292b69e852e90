# Overlay: the encoder is OpenAI's CLIP ViT-B/16, which has text.
model:
  encoder:
    class_path: cl_lightning.encoders.Encoder
    init_args: {model: ViT-B-16-quickgelu, pretrained: null, image_size: null, precision: auto, normalise: true, merge_from: null}
