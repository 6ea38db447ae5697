generate_text:
  _target_: examples.generate_text.GenerateText
  prompts: ["What is the capital of France?"]
  max_new_tokens: 64
  tokenizer: # with the chat template of the training data
    _target_: balanced.data.chat_template.chat_tokenizer
    name: ${data.tokenizer}
    template: ${data.template}
