root: null # the folder with the four IDX files
train:
  _target_: balanced.data.idx.mnist
  part: train
  root: ${..root}
val:
  _target_: balanced.data.idx.mnist
  part: val
  root: ${..root}
