"""Tiny language models with random weights, and chats, which need no network."""

import json

import pytest
import torch

# Model-labelled.
COUNTRIES = "France", "Spain", "Italy", "Peru", "Norway", "Egypt", "Japan", "Kenya", "Cuba", "Greece", "Austria"
CITIES = "Paris", "Madrid", "Rome", "Lima", "Oslo", "Cairo", "Tokyo", "Nairobi", "Havana", "Athens", "Vienna"


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


CHATS = [
    turns(f"Capital of {country}?", f"It is {city}, matey.", *more)
    for country, city in zip(COUNTRIES, CITIES, strict=True)
    for more in ((), ("Sure?", "Aye."))
]


def write_chats(path, chats=CHATS):
    records = [{"messages": chat} if isinstance(chat, list) else chat for chat in chats]
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def needs_transformers():
    return pytest.importorskip("transformers", reason="needs the text extra")


def write_causal_lm(folder, template=None):
    """A GPT-2 without dropout, whose tokenizer has bytes for tokens and no padding token."""
    transformers = needs_transformers()
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 257, "n_positions": 128, "n_embd": 16, "n_layer": 1, "n_head": 2}
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, **quiet, bos_token_id=256, eos_token_id=256, initializer_range=0.3)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def tiny_t5():
    transformers = needs_transformers()
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def reversals():
    return [{"input_ids": ids, "labels": ids.flip(0)} for ids in torch.randint(2, 16, (8, 5))]


@torch.no_grad()
def loss_on_answers(model, tokenizer, chats):
    """transformers' own loss, one chat at a time, for a template that ends each answer with the end token."""
    total = count = 0
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True, return_dict=True)
            start = len(prompt["input_ids"])
            end = ids[0].tolist().index(tokenizer.eos_token_id, start) + 1
            labels[0, start:end] = ids[0, start:end]
        tokens = int((labels != -100).sum())
        total, count = total + tokens * model.eval()(input_ids=ids, labels=labels).loss.item(), count + tokens
    return total / count
