# HDSD on CIFAR-100: 50 classes, then 10 tasks of 5.
extends: base/cifar100.yaml
data: {base_classes: 50, increment: 5}
