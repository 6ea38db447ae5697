path: null # a CSV, TSV or JSON Lines file
val_path: null # null holds out a tenth of each class
text: text # a column's name, or its number from 1 where there is no header
label: label
label_type: class # number for task=regression; list, of classes, for task=multilabel
tokenizer: ${oc.select:model.name,null}
max_length: 256 # in tokens; longer texts are cut
separator: null # null finds a comma, tab, semicolon or bar
encoding: null # for files that are not Unicode, such as cp1252 or gb18030
train:
  _target_: balanced.data.sentences.Sentences
  part: train
  path: ${..path}
  val_path: ${..val_path}
  text: ${..text}
  label: ${..label}
  label_type: ${..label_type}
  tokenizer: ${..tokenizer}
  max_length: ${..max_length}
  separator: ${..separator}
  encoding: ${..encoding}
val:
  _target_: balanced.data.sentences.Sentences
  part: val
  path: ${..path}
  val_path: ${..val_path}
  text: ${..text}
  label: ${..label}
  label_type: ${..label_type}
  tokenizer: ${..tokenizer}
  max_length: ${..max_length}
  separator: ${..separator}
  encoding: ${..encoding}
