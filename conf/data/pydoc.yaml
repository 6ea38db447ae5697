context: 64
train: {_target_: balanced.data.text.pydoc, part: train, context: "${..context}"}
val: {_target_: balanced.data.text.pydoc, part: val, context: "${..context}"}
