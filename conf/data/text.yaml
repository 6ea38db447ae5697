path: null # a text file, or a folder of them
unit: words # or characters
context: 64
max_vocab: 30000 # rarer tokens share one id; null keeps all
encoding: null # for files that are not Unicode, such as cp1252 or gb18030
train:
  _target_: balanced.data.text.corpus
  part: train
  path: ${..path}
  unit: ${..unit}
  context: ${..context}
  max_vocab: ${..max_vocab}
  encoding: ${..encoding}
val:
  _target_: balanced.data.text.corpus
  part: val
  path: ${..path}
  unit: ${..unit}
  context: ${..context}
  max_vocab: ${..max_vocab}
  encoding: ${..encoding}
