_target_: balanced.models.encoder.encoder
name: distilbert/distilbert-base-uncased # on huggingface.co, or a folder
classes: from_data
