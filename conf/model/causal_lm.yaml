_target_: balanced.models.causal_lm.causal_lm
name: HuggingFaceTB/SmolLM2-135M-Instruct # on huggingface.co, or a folder
lora: null # the rank of LoRA adapters, such as 16; null trains all weights
lora_alpha: null # null is twice the rank
lora_dropout: 0.0
lora_targets: all-linear # or the layers' names: [q_proj,v_proj]
dtype: float32 # bfloat16 halves the frozen weights under LoRA
