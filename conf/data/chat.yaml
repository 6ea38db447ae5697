path: null # JSON Lines, with a chat on each line
val_path: null # null holds out a tenth of the chats
tokenizer: ${oc.select:model.name,null}
template: null # a Jinja file, in place of the tokenizer's chat template
max_length: null # in tokens; longer chats are cut; null is the model's context, up to 2048
encoding: null # for files that are not Unicode, such as cp1252 or gb18030
train:
  _target_: balanced.data.chat.Chats
  part: train
  path: ${..path}
  val_path: ${..val_path}
  tokenizer: ${..tokenizer}
  template: ${..template}
  max_length: ${..max_length}
  encoding: ${..encoding}
val:
  _target_: balanced.data.chat.Chats
  part: val
  path: ${..path}
  val_path: ${..val_path}
  tokenizer: ${..tokenizer}
  template: ${..template}
  max_length: ${..max_length}
  encoding: ${..encoding}
