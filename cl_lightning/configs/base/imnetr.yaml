extends: hdsd.yaml
data: {benchmark: imagenet_r, batch_size: 64, test_share: 0.2}
model: {epochs: 15}
mechanisms:
  fusion: {offset: 0.7}
  replay: {shrink: true}
