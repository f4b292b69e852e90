extends: hdsd.yaml
data: {benchmark: cifar100, batch_size: 100}
model: {epochs: 25, extra_epochs: 2, milestones: [16, 22]}
mechanisms:
  fusion: {offset: 0.6}
