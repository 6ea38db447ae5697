root: null # the folder with the four IDX files; null finds Debian's dataset-fashion-mnist
train:
  _target_: balanced.data.idx.fashion_mnist
  part: train
  root: ${..root}
val:
  _target_: balanced.data.idx.fashion_mnist
  part: val
  root: ${..root}
