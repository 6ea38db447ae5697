root: null # holds a folder for each class, or train/ and val/ that do
size: 224 # the side of the square, in pixels
augment: false # random crops and mirroring, in training
train:
  _target_: balanced.data.images.Images
  part: train
  root: ${..root}
  size: ${..size}
  augment: ${..augment}
val:
  _target_: balanced.data.images.Images
  part: val
  root: ${..root}
  size: ${..size}
  augment: ${..augment}
