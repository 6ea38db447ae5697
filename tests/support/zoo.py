"""Other libraries' models at tiny sizes, each with its samples, its collate function and its loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from balanced import along
from tests.support import collated

VOCABULARY, IGNORED = 40, -100
IMAGE, VIDEO, VISION_START = 37, 38, 39  # tokens
PADDING = {"input_ids": 0, "attention_mask": 0, "mm_token_type_ids": 0, "labels": IGNORED}


# Samples, from their index. A key that starts with "target" is for the loss, and the others are for the model.


def words(length):
    return torch.randint(3, IMAGE, (length,))


def sentence(i):
    ids = words(3 + i % 4)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "target": torch.tensor(i % 3)}


def document(i, length=None):
    ids = words(length or 3 + i % 4)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def translation(i):
    return document(i) | {"labels": words(2 + i % 3)}


def picture(i, key="pixel_values", size=16):
    return {key: torch.randn(3, size, size).double(), "target": torch.tensor(i % 3)}


def captioned(i):
    return {"pixel_values": picture(i)["pixel_values"], "input_ids": words(5)}


def patched(i):
    """An image of 4, 8 or 12 patches, of which every four are one token."""
    tokens = 1 + i % 3
    ids = torch.cat([torch.tensor([VISION_START] + [IMAGE] * tokens), words(3)])
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE).long(),
        "labels": ids.masked_fill(ids >= IMAGE, IGNORED),
        "pixel_values": torch.randn(4 * tokens, 24).double(),
        "image_grid_thw": torch.tensor([1, 2, 2 * tokens]),
    }


def spectrogram(i):
    return {"input_features": torch.randn(4, 12).double(), "labels": words(2 + i % 3)}


def waveform(i):
    return {"input_values": torch.randn(40).double(), "target": torch.tensor(i % 3)}


def scene(i):
    boxes = torch.tensor([[2.0, 3.0, 20.0, 24.0]]).double() + 4 * torch.arange(1 + i % 3)[:, None]
    return torch.rand(3, 32 + i, 40).double(), {"boxes": boxes, "labels": torch.arange(len(boxes)) % 2}


def graph(i):
    from torch_geometric.data import Data

    nodes = 2 + i % 4
    edges = torch.randint(nodes, (2, 2 * nodes))
    return Data(x=torch.randn(nodes, 4).double(), edge_index=edges, y=torch.tensor([i % 3]))


# Collate functions


def pad(samples):
    def join(key):
        values = [sample[key] for sample in samples]
        if key in PADDING:
            return pad_sequence(values, batch_first=True, padding_value=PADDING[key])
        return torch.cat(values) if key == "pixel_values" and "image_grid_thw" in samples[0] else torch.stack(values)

    return {key: join(key) for key in samples[0]}


def encode(samples):
    from transformers import BatchEncoding

    return BatchEncoding(pad(samples))


def join_graphs(samples):
    from torch_geometric.data import Batch

    return Batch.from_data_list(samples)


# Losses. Each is a task, and runs with the wrapper as its `model` too.


def forward(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "target"})


def summed(logits, targets):
    loss = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")
    return loss, (targets != IGNORED).sum()


def classify(model, batch):
    output = forward(model, batch)
    return summed(getattr(output, "logits", output), batch["target"])


def classify_every_layer(model, batch):
    output = forward(model, batch)
    assert len(output.hidden_states) == 3
    return summed(output.logits + sum(states[:, 0, :3] for states in output.hidden_states), batch["target"])


def transcribe(model, batch):
    return summed(forward(model, batch).logits, batch["labels"])


def continue_text(model, batch):
    return summed(forward(model, batch).logits[:, :-1], batch["labels"][:, 1:])


def with_router_z_loss(model, batch):
    output = forward(model, batch)
    loss, count = summed(output.logits[:, :-1], batch["labels"][:, 1:])
    z = sum(logits.logsumexp(-1).square() for logits in output.router_logits)
    return loss + 0.1 * (z * batch["attention_mask"].flatten()).sum(), count


def own_loss(model, batch):
    rows = len(batch["input_ids"])
    return forward(model, batch).loss.mean() * rows, rows


def detect(model, batch):
    """A detector gives losses in training mode alone, so in validation only its BatchNorm layers are left out of it."""
    for module in model.modules():
        module.training |= not isinstance(module, nn.BatchNorm2d)
    images, targets = (along(0, part) for part in batch) if isinstance(model, nn.DataParallel) else batch
    return sum(loss.mean() for loss in model(images, targets).values()) * len(batch[0]), len(batch[0])


def detect_each(model, batch):
    if isinstance(model, nn.DataParallel):
        return model.loss(detect_each, [along(0, part) for part in batch]), 1
    return sum(detect(model, ([x], [y]))[0] for x, y in zip(*batch, strict=True)), len(batch[0])


def classify_graphs(model, batch):
    return summed(model(batch), batch.y)


def in_training(model, batch):
    return classify_graphs(model.train(), batch)


# Models


def hugging_face(name, checkpointing=False, **settings):
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(**settings)
    for part in config, *(getattr(config, key) for key in config.sub_configs):
        for key, value in part.to_dict().items() if part else ():
            if "drop" in key and isinstance(value, float):
                setattr(part, key, 0.0)
    model = kind(config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model


def from_timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=3, **settings)


def torchvision_regnet():
    from torchvision.models import regnet

    blocks = regnet.BlockParams([1, 1], [8, 16], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return regnet.RegNet(blocks, num_classes=3, stem_width=8)


def retinanet():
    model = collated.detector()
    model.backbone.insert(1, nn.BatchNorm2d(8))
    return model


def fcos():
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.fcos import FCOSHead

    backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.Tanh())
    backbone.out_channels = 32
    anchors, head = AnchorGenerator(((4,),), ((1.0,),)), FCOSHead(32, 1, 2, num_convs=1)
    return FCOS(backbone, 2, anchor_generator=anchors, head=head, fixed_size=(32, 32))


class GraphClassifier(nn.Module):
    def __init__(self, name, **settings):
        from torch_geometric import nn as geometric

        super().__init__()
        self.body, self.pool = getattr(geometric, name)(4, 8, 2, 3, **settings), geometric.global_mean_pool

    def forward(self, graphs):
        return self.pool(self.body(graphs.x, graphs.edge_index, batch=graphs.batch), graphs.batch)


@dataclass(frozen=True)
class Case:
    library: str
    build: Callable
    sample: Callable
    task: Callable = classify
    collate: Callable = default_collate
    casts: bool = False  # it computes a part in fp32, whatever its weights are
    named: dict[str, str] = field(default_factory=dict)  # by entry point, the words of a warning. Else it is equal.


def transformer(name, settings, sample, task=classify, collate=pad, **facts):
    return Case("transformers", partial(hugging_face, name, **settings), sample, task, collate, **facts)


def timm_model(name, size=32, **settings):
    return Case("timm", partial(from_timm, name, **settings), partial(picture, key="x", size=size))


def graph_network(name, **settings):
    return Case("torch_geometric", partial(GraphClassifier, name, **settings), graph, classify_graphs, join_graphs)


def coupled(wrapper, checked="couples samples"):
    return {"wrapper": wrapper, "step": checked, "harness": checked}


BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = BLOCKS | TOKENS | {"num_labels": 3, "max_position_embeddings": 16}
DECODER = BLOCKS | TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = DECODER | {"num_local_experts": 4, "output_router_logits": True, "experts_implementation": "eager"}
VISION = BLOCKS | {"image_size": 16, "patch_size": 8, "num_labels": 3}
SEQ2SEQ = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
GPT2 = TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
WHISPER = SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8}
WAV2VEC2 = ENCODER | {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 3), "mask_time_prob": 0.0}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "classifier_proj_size": 8}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3}
CLIP = {"text_config": BLOCKS | TOKENS, "vision_config": VISION, "projection_dim": 8}
QWEN2_VL = {
    "text_config": DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
}
unpadded = partial(document, length=5)

CASES = {
    "bert_hidden_states": transformer(
        "BertForSequenceClassification",
        ENCODER | {"output_hidden_states": True},
        sentence,
        classify_every_layer,
        encode,
    ),
    "deberta": transformer("DebertaV2ForSequenceClassification", ENCODER | {"pooler_hidden_size": 16}, sentence),
    "gpt2": transformer("GPT2LMHeadModel", GPT2, document, continue_text),
    "gpt2_own_loss": transformer("GPT2LMHeadModel", GPT2, unpadded, own_loss, casts=True),
    "gpt2_own_loss_padded": transformer(
        "GPT2LMHeadModel", GPT2 | {"initializer_range": 1.0}, document, own_loss, named=coupled("ignored labels")
    ),
    "llama_checkpointing": transformer(
        "LlamaForCausalLM", DECODER | {"checkpointing": True, "use_cache": False}, document, continue_text, casts=True
    ),
    "gemma2": transformer("Gemma2ForCausalLM", DECODER | {"sliding_window": 3}, unpadded, continue_text, casts=True),
    "mamba": transformer("MambaForCausalLM", BLOCKS | TOKENS | {"state_size": 4}, document, continue_text, casts=True),
    "mixtral_router_logits": transformer("MixtralForCausalLM", EXPERTS, document, with_router_z_loss, casts=True),
    "mixtral_load_balancing": transformer(
        "MixtralForCausalLM",
        EXPERTS | {"router_aux_loss_coef": 0.02},
        unpadded,
        own_loss,
        named=coupled("aux_loss", "aux_loss"),
    ),
    "t5": transformer("T5ForConditionalGeneration", T5, translation, transcribe, casts=True),
    "bart": transformer("BartForConditionalGeneration", SEQ2SEQ, translation, transcribe),
    "whisper": transformer("WhisperForConditionalGeneration", WHISPER, spectrogram, transcribe),
    "wav2vec2": transformer("Wav2Vec2ForSequenceClassification", WAV2VEC2, waveform, casts=True),  # CUDA's weight norm
    "vit": transformer("ViTForImageClassification", VISION, picture),
    "swin": transformer("SwinForImageClassification", SWIN | {"num_labels": 3}, picture),
    "resnet": transformer("ResNetForImageClassification", RESNET, picture),
    "clip_contrastive": transformer(
        "CLIPModel",
        CLIP,
        captioned,
        lambda model, batch: own_loss(model, batch | {"return_loss": True}),
        named=coupled("logits_per_image"),
    ),
    "qwen2_vl": transformer("Qwen2VLForConditionalGeneration", QWEN2_VL, patched, continue_text, casts=True),
    "timm_resnet": timm_model("test_resnet"),
    "timm_efficientnet": timm_model("test_efficientnet"),  # BatchNormAct2d
    "timm_convnext": timm_model("test_convnext", dims=(8, 8, 8, 8), depths=(1, 1, 1, 1)),
    "timm_nfnet": timm_model("test_nfnet"),  # F.batch_norm on the weights
    "timm_vit": timm_model("test_vit", img_size=32, depth=2),
    "timm_swin": timm_model(
        "swin_tiny_patch4_window7_224", img_size=32, embed_dim=8, depths=(2, 1), num_heads=(1, 2), drop_path_rate=0.0
    ),
    "torchvision_regnet": Case("torchvision", torchvision_regnet, partial(picture, key="x", size=32)),
    "retinanet": Case("torchvision", retinanet, scene, detect, collated.zipped),
    "fcos": Case("torchvision", fcos, scene, detect, collated.zipped, named=coupled("FCOS", "FCOS")),
    "fcos_image_by_image": Case("torchvision", fcos, scene, detect_each, collated.zipped, casts=True),
    "gcn_batchnorm": graph_network("GCN", norm="batch_norm"),
    "gat_graphnorm": graph_network("GAT", norm="graph_norm"),
}


def model(name):
    torch.manual_seed(0)
    return CASES[name].build().double()


def samples(name, count):
    torch.manual_seed(1)
    return [CASES[name].sample(i) for i in range(count)]


def part(name, role):
    return getattr(CASES[name], role)
