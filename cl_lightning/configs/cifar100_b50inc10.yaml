# HDSD on CIFAR-100: 50 classes, then 5 tasks of 10.
extends: base/cifar100.yaml
data: {base_classes: 50, increment: 10}
