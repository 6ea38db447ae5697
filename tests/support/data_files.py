"""Small files in each format that the datasets read, for the tests of data and configs."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest

# Model-labelled.
WORDS = {"good": ["superb", "delightful", "great", "lovely"], "bad": ["awful", "dull", "terrible", "dreadful"]}
FRAMES = ["{}", "It was {}.", "What a {} film", "I found the whole evening {}, from start to end", "Simply {}!"]
REVIEWS = [(frame.format(word), label) for frame in FRAMES for label, words in WORDS.items() for word in words]


def needs_torchvision():
    try:
        import torchvision
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"torchvision cannot be imported: {error}")
    return torchvision


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_idx(folder, rename=str, pack=False):
    """Returns the training images and labels."""
    images = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    labels = np.arange(20, dtype=np.uint8) % 10
    for prefix, rows in ("train", slice(12)), ("t10k", slice(12, 20)):
        for stem, array in ("images-idx3", images), ("labels-idx1", labels):
            path = folder / rename(f"{prefix}-{stem}-ubyte")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes((gzip.compress if pack else bytes)(idx_bytes(array[rows])))
    return images[:12], labels[:12]


def write_cifar(folder):
    """The binary version. Returns each file's rows: a label and 3,072 pixels."""
    folder.mkdir(parents=True, exist_ok=True)
    batches = {}
    for seed, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        batches[name] = np.random.default_rng(seed).integers(0, 256, (4, 3073), np.uint8)
        batches[name][:, 0] %= 10
        batches[name].tofile(folder / f"{name}.bin")
    return batches


def write_images(folder, colours=("blue", "red"), count=5):
    image = pytest.importorskip("PIL.Image", reason="needs the vision extra's Pillow")
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for i in range(count):
            image.new("RGB", (20 + i, 30), colour).save(folder / colour / f"{i}.png")
    return folder


def write_reviews(path, rows=REVIEWS):
    path.write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows), encoding="utf-8")
    return path


def write_encoder(folder):
    """A tiny BERT with random weights, which needs no network."""
    transformers = pytest.importorskip("transformers", reason="needs the text extra")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,!"]
    vocabulary += sorted({word.strip(".,!") for text, _ in REVIEWS for word in text.lower().split()})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 512}')
    return folder


STORY = "The café opened, at last.\n\n  It's good: 天地玄黄。\n" * 3


def office_document():
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("word/document.xml"), STORY, zipfile.ZIP_DEFLATED)
    return saved.getvalue()
