root: null # the folder with the unpacked binary or Python version
augment: true # random shifts and mirroring, in training
train:
  _target_: balanced.data.cifar.cifar10
  part: train
  root: ${..root}
  augment: ${..augment}
val:
  _target_: balanced.data.cifar.cifar10
  part: val
  root: ${..root}
  augment: ${..augment}
