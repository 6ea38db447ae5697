"""Other libraries' models train unchanged through both entry points."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from scenarios import assert_same_state

from balanced import BalancedDataParallel, BalancedStep


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 30,
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, num_labels=3)
    mask = (torch.arange(6) < torch.randint(2, 7, (7, 1))).long()
    inputs = {"input_ids": torch.randint(30, (7, 6)), "attention_mask": mask}
    return (
        transformers.BertForSequenceClassification(config),
        transformers.BatchEncoding(inputs),
        torch.randint(3, (7,)),
    )


def gpt2():
    transformers = pytest.importorskip("transformers")
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **rates
    )
    return transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(30, (7, 6))}, torch.randint(30, (7, 6))


def resnet():
    models = pytest.importorskip("torchvision.models")
    return models.resnet18(num_classes=3), {"x": torch.randn(7, 3, 32, 32).double()}, torch.randint(3, (7,))


def summed_loss(model, batch):
    inputs, targets = batch
    output = model(**inputs)
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten().to(logits.device), reduction="sum"), targets.numel()


@pytest.mark.parametrize(
    "devices",
    [["cpu"] * 3, pytest.param([0, 0, 0], marks=pytest.mark.gpu), pytest.param(["cpu", 0], marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("make", [bert, gpt2, resnet])
def test_both_entry_points(make, devices):
    torch.manual_seed(0)
    bare, *batch = make()
    sgd = partial(torch.optim.SGD, lr=0.001, momentum=0.9)
    step = BalancedStep(copy.deepcopy(bare.double()), summed_loss, sgd, devices, gpu0_bsz=1)
    net = BalancedDataParallel(1, copy.deepcopy(bare), devices).to(devices[0])
    for model in bare, net:
        optimizer = sgd(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            loss, count = summed_loss(model, batch)
            (loss / count).backward()
            optimizer.step()
    step(batch), step(batch)
    assert type(net.eval()(**batch[0])) is type(bare.eval()(**batch[0]))
    # A key's bias has no gradient in theory: what it gets is rounding.
    expected = {key: value for key, value in bare.state_dict().items() if "key.bias" not in key}
    for trained in net.module, step.module:
        assert_same_state({key: trained.state_dict()[key] for key in expected}, expected)
