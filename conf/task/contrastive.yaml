_target_: balanced.training.contrastive.Contrastive
temperature: 0.05 # unless the model has a logit_scale, which it then learns
