_target_: balanced.training.language_tasks.Seq2Seq
label_smoothing: 0.0
target: labels # the key, where a sample is a dict
tokenizer: ${oc.select:data.tokenizer,${oc.select:model.name,null}} # turns predictions into text; null keeps token ids
generation: # the arguments of generate(), for balanced predict
  max_new_tokens: 128
  do_sample: false
