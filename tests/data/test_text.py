"""The reader of plain text, its encodings and its windows of tokens."""

import pickle
import re
import shlex
import unicodedata
from collections import Counter

import pytest
from balanced.data import decoding, text
from balanced.data.text import IGNORED, Windows, corpus

from balanced.utils.cache import sharing
from tests.support import spies
from tests.support.data_files import STORY, office_document


def read(path, unit="characters", **settings):
    windows = corpus("train", path, unit, context=1, **settings)
    return [windows.tokens[i] for i in windows.ids]


def test_every_token_but_the_first_is_a_target_once():
    tokens = list("the quick brown fox jumps over the lazy dog, twice")
    train, val = (pickle.loads(pickle.dumps(Windows(tokens, part, 4))) for part in ("train", "val"))
    assert train.tokens == [token for token, _ in Counter(tokens).most_common()]
    runs = [*list(train)[:9], *val, *list(train)[9:]]
    pairs = [(x, y) for inputs, targets in runs for x, y in zip(inputs, targets, strict=True) if y != IGNORED]
    assert [train.tokens[x] for x, _ in pairs] == tokens[:-1]
    assert [train.tokens[y] for _, y in pairs] == tokens[1:]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("It's café_2, ok", ["It", "'", "s", "café_2", ",", "ok"]),
        ("我用GPU训练。", ["我", "用", "GPU", "训", "练", "。"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("한국어 문장", ["한국어", "문장"]),
        ("กินข้าว", ["กิ", "น", "ข้", "า", "ว"]),
    ],
)
def test_words_of_each_script(tmp_path, line, words):
    (tmp_path / "a").write_text(f"{line}\n" * 6, encoding="utf-8")
    assert read(tmp_path / "a", "words") == words * 6


SAVED = {
    **{name: STORY.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": STORY.replace("\n", "\r\n").encode(),
    "cr": STORY.replace("\n", "\r").encode(),
    "nfd": unicodedata.normalize("NFD", STORY).encode(),
    "no-break-spaces": STORY.replace(" ", "\xa0").encode(),
    "spaces-at-line-ends": STORY.replace("\n", " \t\n").encode(),
    "no-last-line-end": STORY.rstrip().encode(),
    "blank-lines-and-ctrl-z": (STORY + "\n\n\x1a").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(tmp_path, how):
    (tmp_path / "a.txt").write_bytes(SAVED[how])
    assert "".join(read(tmp_path / "a.txt")) == STORY


def test_an_unknown_encoding_names_the_line_and_the_setting(train, tmp_path):
    story = "Title\r\n\r\n" + "天地玄黄。宇宙洪荒。\r\n" * 3
    (tmp_path / "a.txt").write_bytes(story.encode("gb18030"))
    settings = "data=text", "model=lstm", "data.path=a.txt"
    train(*settings, ok=False).refused("a.txt, line 3", "0xcc", "data.encoding", "gb18030")
    train(*settings, "data.encoding=chinese-ish", ok=False).refused("data.encoding=chinese-ish")
    assert "".join(read(tmp_path / "a.txt", encoding="gb18030")) == story.replace("\r", "")


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Größe und Maße, déjà vu.", "cp1252"),
        ("Привет, как дела сегодня?", "cp1251"),
        ("Привет, как дела сегодня?", "utf-16-le"),
        ("今日はとても良い天気ですね。", "cp932"),
        ("오늘 날씨가 좋습니다.", "cp949"),
        ("今天天氣很好。我們去散步。", "big5"),
        ("Größe und Maße, déjà vu.", "latin-1"),
        ("Größe und Maße, déjà vu.", "utf-32-le"),
        ("lol 😂😂 @you #tag :-) 你好!!!", "gb18030"),
    ],
)
def test_a_named_encoding_is_read_and_utf_8_stays_what_it_is(tmp_path, line, encoding):
    for saved_as in encoding, "utf-8":
        (tmp_path / "a").write_bytes((f"{line}\n" * 8).encode(saved_as))
        assert "".join(read(tmp_path / "a", encoding=encoding)) == f"{line}\n" * 8


def test_a_folders_file_in_an_encoding_that_was_not_named_is_refused_and_not_skipped(tmp_path):
    (tmp_path / "a.txt").write_bytes(STORY.encode())
    (tmp_path / "b.txt").write_bytes("Title\nThe café opened, at last.\n".encode("cp1252") * 5)
    with pytest.raises(ValueError, match=r"b.txt, line 2: byte 0xe9.*data.encoding"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["诗.txt", "café (2).txt", "it's.txt", "a,b.txt", "a=b.txt", "[1] $x!.txt"])
def test_a_path_that_hydra_refuses_is_shown_as_it_must_be_typed(train, tmp_path, name):
    (tmp_path / name).write_text("a b c " * 20)
    settings = "data=text", "model=lstm", "model.width=4", "data.context=2", "parallel=single", "trainer.max_steps=1"
    refusal = train(*settings, f"data.path={name}", ok=False)
    refusal.refused(f"data.path={name}")
    shown = shlex.shlex(
        refusal.err[re.search("[\"']data.path='(?!a b)|'data.path=", refusal.err).start() :], posix=True
    )
    shown.whitespace, shown.whitespace_split = " ;\n", True
    assert train(*settings, shown.get_token()).summary["train_samples"] == 27


def test_a_folder_is_its_text_files_in_order(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    (tmp_path / "c.md").write_bytes("déjà trois".encode("cp1252"))
    (tmp_path / "b" / "README").write_bytes("déjà deux".encode("utf-16"))
    (tmp_path / "a.txt").write_bytes("déjà un".encode())
    (tmp_path / "empty.txt").touch()
    (tmp_path / ".hidden").write_text("no")
    (tmp_path / "cover.jpg").write_bytes(bytes(range(256)))
    assert "".join(read(tmp_path, encoding="cp1252")) == "déjà un\ndéjà deux\ndéjà trois\n"
    assert "not plain text: cover.jpg" in caplog.text


def test_rare_tokens_share_one_id(tmp_path):
    (tmp_path / "a").write_text("a b a c a b d a b e a")
    assert " ".join(read(tmp_path / "a", "words", max_vocab=3)) == "a b a <unk> a b <unk> a b <unk> a"


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"", {}, "0 tokens"),
        (b"word " * 500, {}, "500 tokens, but data.context=64 needs 578"),
        (office_document(), {}, "Office document"),
        (b"word", {"unit": "chars"}, "data.unit='chars'"),
        (b"word", {"context": 0}, "data.context=0"),
        (b"word", {"max_vocab": 1}, "data.max_vocab=1"),
    ],
    ids=range(6),
)
def test_refusals(tmp_path, content, settings, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        corpus("train", tmp_path / "a", **settings)


def test_too_much_is_refused_before_any_of_it_is_read(tmp_path, monkeypatch):
    for name in "a", "b":
        with (tmp_path / name).open("wb") as file:
            file.truncate(decoding.MAX_BYTES // 2 + 1)
    monkeypatch.setattr(decoding, "from_bytes", None)
    with pytest.raises(ValueError, match="over 256 MiB"):
        corpus("train", tmp_path)
    with (tmp_path / "a").open("wb") as file:
        file.truncate(decoding.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over 256 MiB"):
        corpus("train", tmp_path / "a")
    monkeypatch.setattr(text, "MAX_FILES", 0)
    with pytest.raises(ValueError, match="over 0 files"):
        corpus("train", tmp_path)


def test_a_job_reads_its_text_once_and_the_next_job_anew(train, tmp_path):
    settings = "data=text", "data.path=a.txt", "data.context=2", "model=lstm", "parallel=single", "trainer.max_steps=1"
    for runs in 10, 30:
        (tmp_path / "a.txt").write_text("a b " * runs + "c")
        with spies.calls_of("text reading") as reading:
            summary = train(*settings, "model.width=8").summary
        assert (reading.call_count, summary["train_samples"], summary["val_samples"]) == (1, runs * 0.9, runs // 10)


def test_parts_with_other_settings_share_nothing(tmp_path):
    (tmp_path / "a").write_text("one two " * 20)
    with sharing():
        assert corpus("train", tmp_path / "a", "words", 2).vocab == 2
        assert corpus("val", tmp_path / "a", "characters", 2).vocab == 7
        with pytest.raises(ValueError, match=r"data.context=\[2\]"):
            corpus("val", tmp_path / "a", "words", [2])


def test_a_model_learns_chinese_characters(train, tmp_path):
    (tmp_path / "a.txt").write_text("天地玄黄。宇宙洪荒。日月盈昃。\n" * 40, encoding="utf-8")
    settings = "data=text", "data.path=a.txt", "data.unit=characters", "data.context=12", "model=lstm"
    assert train(*settings, "model.width=32", "optimizer.lr=0.05").summary["val_accuracy"] > 0.8
