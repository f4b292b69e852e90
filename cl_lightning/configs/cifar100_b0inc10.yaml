# HDSD on CIFAR-100: 10 tasks of 10 classes.
extends: base/cifar100.yaml
data: {base_classes: 0, increment: 10}
