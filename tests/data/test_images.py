"""The readers of image data sets."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from balanced.data import idx, images
from balanced.data.cifar import cifar10
from balanced.data.pixels import scaled
from balanced.models.vision import classifier
from torch.utils.data import DataLoader

from tests.support.data_files import idx_bytes, needs_torchvision, write_cifar, write_idx, write_images

IMAGES = "train-images-idx3-ubyte"


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, False),
        ("{}.gz".format, True),
        ("{}.gz".format, False),
        ("MNIST/raw/{}".format, False),
        ("{0}/{0}".format, False),
        (lambda name: name.replace("-idx", ".idx"), False),
    ],
)
def test_idx_files_as_they_come(tmp_path, rename, pack):
    pixels, labels = write_idx(tmp_path, rename, pack)
    data = idx.mnist("train", tmp_path)
    x, y = data.collate(data.__getitems__([7, 2]))
    assert torch.equal(x, torch.from_numpy(pixels[[7, 2], None]) / 255)
    assert y.tolist() == labels[[7, 2]].tolist()
    assert [int(label) for _, label in idx.mnist("val", tmp_path)] == [2, 3, 4, 5, 6, 7, 8, 9]


def test_a_whole_batch_also_suits_another_collate_function(tmp_path):
    write_idx(tmp_path)
    data = pickle.loads(pickle.dumps(idx.mnist("train", tmp_path)))
    one_by_one = data.collate([data[i] for i in range(5)])
    torch.testing.assert_close(next(iter(DataLoader(data, batch_size=5))), one_by_one)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (IMAGES, b"<!DOCTYPE html><html>Not found", "not an IDX file"),
        (IMAGES, idx_bytes(np.zeros((12, 28, 28), np.uint8))[:-1], "does not hold the 9,408 bytes"),
        (IMAGES, gzip.compress(idx_bytes(np.zeros((12, 28, 28), np.uint8)))[:-9], "is damaged"),
        (IMAGES, b"\0\0\x08\x03" + struct.pack(">3I", 10**9, 28, 28), "1 GiB"),
        (IMAGES, idx_bytes(np.zeros((11, 28, 28), np.uint8)), "11 images.*12 labels"),
        ("train-labels-idx1-ubyte", idx_bytes(np.full(12, 26, np.uint8)), "label 26"),
    ],
    ids=["page", "short", "cut-gzip", "huge", "counts", "label"],
)
def test_bad_idx_files(tmp_path, name, content, message):
    write_idx(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        idx.mnist("train", tmp_path)


def test_absent_files_say_where_to_get_them(train, tmp_path, monkeypatch):
    monkeypatch.setattr(idx, "DEBIAN_FASHION", tmp_path / "absent")
    train("data=fashion_mnist", ok=False).refused("data.root", "apt install dataset-fashion-mnist")
    train("data=mnist", f"data.root={tmp_path}", ok=False).refused(IMAGES, "download=True")
    train("data=cifar10", "data.root=nowhere", ok=False).refused("data.root=nowhere", "cifar.html")


@pytest.mark.skipif(not idx.DEBIAN_FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    for part, each in ("train", 6000), ("val", 1000):
        data = idx.fashion_mnist(part)
        assert data.labels.bincount().tolist() == [each] * 10
        assert data[0][0].shape == (1, 28, 28)


def test_both_cifar_versions_hold_the_same(tmp_path):
    batches = write_cifar(tmp_path / "a" / "cifar-10-batches-bin")
    python = tmp_path / "b" / "cifar-10-batches-py"
    python.mkdir(parents=True)
    for order, (name, rows) in zip("CFCFCF", batches.items(), strict=True):
        batch = {b"data": np.array(rows[:, 1:], order=order), b"labels": rows[:, 0].tolist()}
        (python / name).write_bytes(pickle.dumps(batch, protocol=3))
    rows = np.concatenate(list(batches.values())[:5])
    for root in "a", "b":
        data = cifar10("train", tmp_path / root)
        assert np.array_equal(data.images.flatten(1), rows[:, 1:]) and np.array_equal(data.labels, rows[:, 0])
        assert np.array_equal(cifar10("val", tmp_path / root).images.flatten(1), batches["test_batch"][:, 1:])


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": Touch()}))
    with pytest.raises(ValueError, match="asks to run"):
        cifar10("val", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_cut_cifar_file_is_named(tmp_path):
    write_cifar(tmp_path)
    (tmp_path / "data_batch_3.bin").write_bytes(bytes(5000))
    with pytest.raises(ValueError, match=r"data_batch_3\.bin is not a whole"):
        cifar10("train", tmp_path)


def test_cifar_shifts_and_mirrors_in_training_only(tmp_path):
    write_cifar(tmp_path)
    data, val = cifar10("train", tmp_path), cifar10("val", tmp_path)
    padded = torch.nn.functional.pad(data.images[0], [4] * 4)
    crops = [scaled(padded[:, y : y + 32, x : x + 32]) for y in range(9) for x in range(9)]
    crops += [crop.flip(2) for crop in crops]
    torch.manual_seed(0)
    drawn = {[torch.equal(x, crop) for crop in crops].index(True) for x, _ in data.__getitems__([0] * 20)}
    assert len(drawn) > 10 and min(drawn) < 81 <= max(drawn)
    assert torch.equal(val[0][0], scaled(val.images[0]))


@pytest.fixture
def pillow():
    return pytest.importorskip("PIL.Image", reason="needs the vision extra's Pillow")


def colour(*rgb):
    return scaled(torch.tensor(rgb, dtype=torch.uint8).view(3, 1, 1)).expand(3, 8, 8)


def test_stray_files_change_nothing(tmp_path, caplog):
    root = write_images(tmp_path / "pets", count=11)
    clean = [images.Images(part, root, 8).samples for part in ("train", "val")]
    assert [len(samples) for samples in clean] == [18, 4] and not set(clean[0]) & set(clean[1])
    for stray in "a.csv", "cover.png", "red/Thumbs.db", "red/._0.png", "red/b.txt", "__MACOSX/0.png", ".git/0.png":
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("stray")
    (root / "empty").mkdir()
    (root / "red" / "loop").symlink_to(root / "red")
    assert [images.Images(part, root, 8).samples for part in ("train", "val")] == clean
    assert "a.csv, cover.png, red/b.txt." in caplog.text


def test_val_folder_keeps_the_labels_of_train(tmp_path):
    write_images(tmp_path / "Train")
    write_images(tmp_path / "valid", ["red"], 2)
    train, val = (pickle.loads(pickle.dumps(images.Images(part, tmp_path, 8))) for part in ("train", "val"))
    assert (len(train), len(val), val.classes, val[0][1]) == (10, 2, ["blue", "red"], 1)
    torch.testing.assert_close(val[0][0], colour(255, 0, 0))
    write_images(tmp_path / "valid", ["green"])
    with pytest.raises(ValueError, match=r"lacks \(green\)"):
        images.Images("val", tmp_path, 8)


@pytest.mark.parametrize(
    ("first", "second"),
    [("Training", "Testing"), ("train", "dev"), ("seg_train", "seg_test"), ("training set", "test set")],
)
def test_parts_under_other_names_are_not_taken_for_classes(tmp_path, caplog, first, second):
    for name, count in (first, 3), (second, 2), ("spare", 1):
        write_images(tmp_path / name, count=count)
    train, val = (images.Images(part, tmp_path, 8) for part in ("train", "val"))
    assert (train.classes, len(train), len(val)) == (["blue", "red"], 6, 4)
    assert "training images: spare." in caplog.text


def test_train_can_be_a_class(tmp_path):
    write_images(tmp_path)
    (tmp_path / "red").rename(tmp_path / "train")
    write_images(tmp_path / "toy_train")
    assert images.Images("train", tmp_path, 8).classes == ["blue", "toy_train", "train"]


def test_a_wrong_level_names_the_root_that_works(tmp_path):
    write_images(tmp_path / "a" / "pets")
    write_images(tmp_path / "b" / "train")
    write_images(tmp_path / "b", ["red"]).joinpath("red").rename(tmp_path / "b" / "test")
    for root in "ab":
        with pytest.raises(ValueError, match=r"set data\.root=") as refusal:
            images.Images("val", tmp_path / root, 8)
        better = str(refusal.value).partition("set data.root=")[2].removesuffix(" to validate on a tenth of those")
        assert images.Images("val", better, 8).classes == ["blue", "red"]


@pytest.mark.parametrize(
    ("mode", "value", "name", "seen"),
    [
        ("L", 100, "a.PNG", (100, 100, 100)),
        ("I;16", 100 * 257, "a.png", (100, 100, 100)),
        ("RGBA", (0, 0, 0, 0), "a.png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "a.tiff", (255, 0, 0)),
        ("P", (255, 0, 0), "a.gif", (255, 0, 0)),
        ("RGB", (0, 0, 0), "deeper/a.jpeg", (0, 0, 0)),
    ],
)
def test_any_kind_of_image_reads_as_a_viewer_shows_it(pillow, tmp_path, mode, value, name, seen):
    write_images(tmp_path / "train")
    path = tmp_path / "val" / "red" / name
    path.parent.mkdir(parents=True)
    pillow.new(mode, (40, 9), value).save(path)
    torch.testing.assert_close(images.Images("val", tmp_path, 8)[0][0], colour(*seen))


def test_a_photo_is_turned_upright_and_augmented_in_training_only(pillow, tmp_path):
    upright = pillow.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    exif = pillow.Exif()
    exif[0x0112] = 6
    for folder in "train/a", "train/b", "val/a":
        (tmp_path / folder).mkdir(parents=True)
        upright.rotate(90).save(tmp_path / folder / "0.png", exif=exif)
    expected = scaled(torch.from_numpy(np.array(upright)).permute(2, 0, 1))
    torch.manual_seed(0)
    assert torch.equal(images.Images("val", tmp_path, 8, augment=True)[0][0], expected)
    assert not torch.equal(images.Images("train", tmp_path, 8, augment=True)[0][0], expected)


def test_bad_image_folders(train, tmp_path, monkeypatch):
    root = write_images(tmp_path / "pets")
    train("data=images", f"data.root={root / 'red'}", ok=False).refused("no subfolder", "data.root")
    (root / "red" / "page.jpg").write_text("<html>")
    train("data=images", f"data.root={root}", ok=False).refused("page.jpg cannot be read as an image")
    monkeypatch.setattr(images, "MAX_FILES", 7)
    train("data=images", f"data.root={root}", ok=False).refused("over 7 files")


def test_a_torchvision_model_loads_back_into_torchvision(train):
    torchvision = needs_torchvision()
    run = train("model=torchvision", "model.name=shufflenet_v2_x0_5", "trainer.max_steps=1", "parallel.gpu0_bsz=2")
    torchvision.models.shufflenet_v2_x0_5(num_classes=10).load_state_dict(run.weights)


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1"])
def test_pretrained_weights_get_a_new_head(tmp_path, monkeypatch, name):
    models = needs_torchvision().models
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub" / "checkpoints" / Path(models.get_model_weights(name).DEFAULT.url).name
    cached.parent.mkdir(parents=True)
    torch.save(saved := models.get_model(name).state_dict(), cached)
    model = classifier(name, [3, 32, 32], 3, "DEFAULT")
    assert model.training and model(torch.randn(2, 3, 32, 32)).shape == (2, 3)
    first = next(iter(saved))
    assert torch.equal(model.state_dict()[first], saved[first])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnet-18"}, "try resnet18"),
        ({"weights": "imagenet"}, "IMAGENET1K_V1"),
        ({"shape": [3, 4, 4]}, r"cannot take images of \[3, 4, 4\]"),
        ({"shape": [64]}, "takes images"),
    ],
)
def test_bad_torchvision_settings(settings, message):
    needs_torchvision()
    with pytest.raises(ValueError, match=message):
        classifier(**{"name": "squeezenet1_1", "shape": [3, 32, 32], "classes": 2} | settings)
