extends: hdsd.yaml
data: {benchmark: imagenet100, batch_size: 128}
model: {epochs: 15}
mechanisms:
  fusion: {offset: 0.5}
