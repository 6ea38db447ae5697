"""The readers of tables and of labelled sentences."""

import csv
import io
import json
import pickle
import shutil
import unicodedata

import pytest
import torch
from balanced.data.holdout import held_out
from balanced.data.sentences import Sentences
from balanced.data.table import class_names, read_table
from balanced.models.encoder import encoder as classifier

from balanced.utils.cache import sharing
from tests.support import spies
from tests.support.data_files import REVIEWS, office_document, write_encoder, write_reviews

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
NO_DROPOUT = "+model.hidden_dropout_prob=0.0", "+model.attention_probs_dropout_prob=0.0"
ROWS = [("Café, at last", "1"), ('"No"; never', "0"), ("two\nlines", "1"), ("好\t不好", "0")]


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return out.getvalue()


CSV = delimited()
OBJECTS = [{"text": text, "label": int(label)} for text, label in ROWS]
JSONL = "".join(json.dumps(each) + "\n" for each in OBJECTS)
SAVED = {
    "clean": CSV,
    "bom": CSV.encode("utf-8-sig"),
    "excel-unicode": delimited(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16-without-bom": CSV.encode("utf-16-le"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "nfd": unicodedata.normalize("NFD", CSV),
    "semicolons": delimited(delimiter=";"),
    "bars": delimited(delimiter="|"),
    "sep-line": "sep=^\n" + delimited(delimiter="^"),
    "spaces": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header": delimited(header=(" Text", "LABEL ")),
    "title": 'Reviews, 5" disks\n"Exported;today\n\n' + CSV,
    "blank-rows": CSV.replace(",0\n", ",0\n\n  \n,\n"),
    "columns": delimited([(i, label, text, "") for i, (text, label) in enumerate(ROWS)], ("", "label", "text", "")),
    "spare-separator": delimited([(*row, "note", "") for row in ROWS], ("text", "label", "note")),
    "joined": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    "fence": f"```csv\n{CSV}```\n",
    "floats": CSV.replace(",1\n", ",1.0\n").replace(",0\n", ",0.000e+00\n"),
    "jsonl": JSONL,
    "jsonl-windows": JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode("utf-16"),
    "json-array": json.dumps(OBJECTS, indent=2),
}


def table(tmp_path, content, **settings):
    (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(tmp_path / "a.csv", **settings)


def rows(*arguments, **settings):
    found = table(*arguments, **settings)
    return list(zip(found.texts, found.labels, strict=True))


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(tmp_path, how):
    assert rows(tmp_path, SAVED[how]) == ROWS


@pytest.mark.parametrize("separator", "\t,;")
def test_columns_by_number_where_there_is_no_header(tmp_path, separator):
    assert rows(tmp_path, delimited([row[::-1] for row in ROWS], None, delimiter=separator), text=2, label=1) == ROWS


def test_settings_for_what_cannot_be_found_out(tmp_path):
    content = delimited(header=("评论", "类别"), delimiter="~").encode("gb18030")
    assert rows(tmp_path, content, text="评论", label="类别", separator="~", encoding="gb18030") == ROWS


def test_a_bare_quote_in_tsv_swallows_no_row(tmp_path):
    expected = [('"Never again', "0"), ("fine", "1"), ('a screen of 12"', "1")]
    found = read_table(write_reviews(tmp_path / "a.tsv", expected))
    assert list(zip(found.texts, found.labels, strict=True)) == expected


@pytest.mark.parametrize("form", ["{text},{label}", "{label};{text}", "7,{text},{label},web"])
@pytest.mark.parametrize("count", [3, 300])
def test_a_quoted_cell_that_swallows_rows_is_pointed_out(tmp_path, caplog, form, count):
    texts = ["fine", "dull", '"Never again', *(f"review {i}" for i in range(count)), 'a screen of 12"', "good"]
    lines = [form.format(text=text, label=i % 2) for i, text in enumerate(texts)]
    assert len(rows(tmp_path, "\n".join([form.format(text="text", label="label"), *lines]))) == 4
    assert len(caplog.records) == 1 and f"a.csv, line 4 (to line {count + 5})" in caplog.text


def test_a_swallowed_class_is_pointed_out_too(tmp_path, caplog):
    table(tmp_path, 'text,label\na,good\n"b,bad\n' + "so so,fair\n" * 50 + 'c",bad\nd,good\n')
    assert "line 3 (to line 54)" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "Dear Sir,\n\nIt broke, twice.\nYours,\nAnn",
        "Roses are red, they say,\nand violets, blue\n" * 100,
        "I came, I saw\n" * 100,
        "My log:\n" + "".join(f"{i},{i * i}\n" for i in range(100)),
        "Out of five,1\nor rather less,\nif I could\ngive less",
    ],
    ids=range(5),
)
def test_a_text_of_many_lines_draws_no_warning(tmp_path, caplog, text):
    expected = [*ROWS, (text.strip(), "1")]
    assert rows(tmp_path, delimited(expected)) == expected and not caplog.records


def test_a_long_document(tmp_path):
    long = "word, " * 50_000 + "end"
    assert rows(tmp_path, delimited([(long, "1")])) == [(long, "1")]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CSV + "a, b,1\n", {}, "line 7: the row has 3 cell.*holds ','"),
        ("label,text,note\n0,slow, dull,\n1,fine,\n", {}, "line 2: the row has 4 cell.*holds ','"),
        (CSV + "End of report\n", {}, "line 7: the row has 1 cell"),
        (CSV + '"open,1\nmore,0\n', {}, "line 7: a quote is not closed"),
        (CSV + ",1\n", {}, "line 7: data.text=text holds ''"),
        (CSV + ",1\na,0\nb,\n" * 7, {}, r"line 7: data.text.*also missing on line\(s\) 9, 10, 12, .* and 3 more"),
        (CSV + "a,NaN\n", {}, "line 7: data.label=label holds 'NaN'"),
        (CSV + "a,#DIV/0!\n", {}, "line 7: data.label=label holds '#DIV/0!'"),
        (CSV + "a,about 1\n", {}, "line 7: the label 'about 1' occurs only here"),
        ("text,label\na,good\nb,good\nc,bad\nd,Bad.\n", {}, "line 5: the label 'Bad.'.*line 4's 'bad'"),
        ("text,label\na,1\nb,2\nc,3\n", {}, "3 distinct label.*data.label"),
        ("text,label\na,1\nb,1\n", {}, "1 distinct label"),
        ("Title\nreview,stars\na,1\n", {}, "data.text=text or data.label=label.*Line 2 .*'review', 'stars'"),
        ("text,text,label\na,b,1\n", {}, "line 1: 2 columns are called data.text=text"),
        ("text,label\ncafé,1\n".encode("cp1252"), {}, "line 2: byte 0xe9.*data.encoding=cp1252"),
        (CSV, {"text": 1, "label": 2}, "line 1: .*looks like a header"),
        ("a,b;1\nc,d;1\n", {"text": 1, "label": 2}, "',' and ';' both give.*data.separator"),
        (CSV, {"separator": "::"}, "data.separator='::'"),
        (CSV, {"label": "text"}, "both text"),
        ("text,label\n", {}, "no rows"),
        (" \n", {}, "is empty"),
        (office_document(), {}, "save it as text or CSV"),
        (JSONL + '\n{"text": "a", "label": 1\n', {}, "line 6: .*not valid JSON"),
        (JSONL + '{"body": "a", "label": 1}', {}, "line 5: there is no key data.text=text, only body, label"),
        (JSONL + '{"text": "a", "label": [0, 1]}', {}, "line 5: .*not one class"),
        (JSONL + '{"text": null, "label": 1}', {}, "line 5: .*not a text"),
        (JSONL + "3", {}, "line 5: a record must be an object"),
    ],
    ids=range(27),
)
def test_a_refusal_names_the_line_and_the_cause(tmp_path, content, settings, message):
    with pytest.raises(ValueError, match=message):
        class_names(table(tmp_path, content, **settings))


def test_numbers_sort_by_value_and_a_lone_label_is_pointed_out(tmp_path, caplog):
    found = table(tmp_path, "text,label\na,10\nb,2\nc,10\nd,2\nTotal,24\n")
    assert class_names(found, report=True) == ["2", "10", "24"]
    assert "'24' (line 6)" in caplog.text


def test_a_tenth_of_each_class_is_held_out_and_repeats_stay_together():
    keys, labels = [f"text {i}" for i in range(121)], [0] * 100 + [1] * 20 + [2]
    chosen = held_out(keys, labels)
    assert (sum(chosen[:100]), sum(chosen[100:120]), chosen[120]) == (10, 2, False)
    assert held_out(keys[::-1] + keys, labels[::-1] + labels) == chosen[::-1] + chosen


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


def test_batches_are_padded_to_a_few_lengths(encoder, tmp_path):
    path = write_reviews(tmp_path / "a.tsv")
    data = pickle.loads(pickle.dumps(Sentences("val", encoder, path, path, max_length=9)))
    assert data.collate([data[0], data[8]])["attention_mask"].tolist() == [[1] * 3 + [0] * 5, [1] * 6 + [0] * 2]
    long = Sentences("val", encoder, path, path, max_length=500)
    masks = [long.collate([("! " * words, 0)])["attention_mask"] for words in range(1, 600, 7)]
    assert [int(mask.sum()) for mask in masks] == [min(words + 2, 500) for words in range(1, 600, 7)]
    assert {mask.size(1) for mask in masks} == {8, 16, *range(32, 257, 32), 320, 384, 448, 500}
    batch = data.collate(data.samples)
    assert batch["input_ids"].shape == (len(REVIEWS), 9)
    assert [data.classes[i] for i in batch["labels"]] == [label for _, label in REVIEWS]


def test_padding_stays_within_the_positions_of_the_model(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "short")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 77}))
    data = Sentences("val", folder, path := write_reviews(tmp_path / "a.tsv"), path)
    assert [data.collate([("! " * words, 0)])["input_ids"].size(1) for words in (68, 75)] == [75, 77]


def test_both_parts_come_from_one_reading_and_one_tokenizer(encoder, tmp_path):
    path = write_reviews(tmp_path / "a.tsv")
    with sharing(), spies.calls_of("table reading") as reading:
        train, val = (Sentences(part, encoder, path) for part in ("train", "val"))
    assert reading.call_count == 1 and train.collate is val.collate
    assert [train.samples, val.samples] == [Sentences(part, encoder, path).samples for part in ("train", "val")]


def test_bad_settings_for_an_encoder(encoder, train, tmp_path):
    write_reviews(tmp_path / "a.tsv")
    write_reviews(tmp_path / "b.tsv", [("dull", "bad"), ("so so", "fair")])
    settings = "experiment=finetune", "data.path=a.tsv", f"model.name={encoder}"
    train(*settings, "data.val_path=b.tsv", ok=False).refused("b.tsv, line 3", "'fair'")
    train(*settings, "data.max_length=600", ok=False).refused("data.max_length=600", "512")
    train(*settings[:2], f"model.name={tmp_path}", ok=False).refused("model.name")
    train("data=table", "data.path=a.tsv", ok=False).refused("model=encoder")
    train("experiment=finetune", ok=False).refused("data.path is not set")


def test_only_a_loss_of_pretrained_weights_is_a_warning(encoder, caplog, capfd):
    classifier(encoder, 3)
    assert "at random" not in caplog.text and "MISSING" not in caplog.text + capfd.readouterr().err
    classifier(encoder, 3, max_position_embeddings=600)
    assert "1 of the encoder's own weights, such as bert.embeddings.position_embeddings.weight" in caplog.text


def test_texts_that_the_tokenizer_does_not_know_give_a_warning(encoder, tmp_path, caplog):
    Sentences("train", encoder, write_reviews(tmp_path / "a.tsv"))
    assert "unknown" not in caplog.text
    Sentences("train", encoder, write_reviews(tmp_path / "a.tsv", [(f"好{i}", i % 2) for i in range(8)]))
    assert "tokens are unknown" in caplog.text


@pytest.mark.slow
def test_a_pretrained_encoder_learns_the_same_however_its_rows_are_padded(train, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the text extra")
    try:
        transformers.AutoModel.from_pretrained(PRETRAINED)
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be fetched: {error}")
    write_reviews(tmp_path / "a.tsv")
    # Words that training never shows: only what the model knew before can sort them.
    unseen = {"good": ["wonderful", "excellent", "fantastic"], "bad": ["horrible", "boring", "lousy"]}
    write_reviews(tmp_path / "b.tsv", [(f"It was {w}.", label) for label, words in unseen.items() for w in words])
    settings = [
        *("experiment=finetune", f"model.name={PRETRAINED}", "data.path=a.tsv", "data.val_path=b.tsv"),
        *NO_DROPOUT,
        *("trainer.batch_size=10", "trainer.epochs=1", "optimizer.lr=5e-4"),
    ]
    single = train(*settings, "parallel=single")
    assert single.summary["val_accuracy"] == 1
    run = train(*settings, "parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=2")
    assert run.summary["val_loss"] == pytest.approx(single.summary["val_loss"], abs=1e-5)
    torch.testing.assert_close(run.weights["classifier.weight"], single.weights["classifier.weight"])


def test_an_encoder_trains_the_same_in_replicas(encoder, train, tmp_path):
    write_reviews(tmp_path / "a.tsv")
    settings = "experiment=finetune", f"model.name={encoder}", "data.path=a.tsv", "trainer.precision=fp64", *NO_DROPOUT
    single = train(*settings, "parallel=single").weights
    for strategy, workers in ("balanced", 2), ("balanced_gather", 0):
        run = train(*settings, f"parallel={strategy}", "parallel.gpu0_bsz=2", f"trainer.workers={workers}")
        torch.testing.assert_close(run.weights, single, rtol=0, atol=1e-9)


def test_labels_may_be_numbers_or_lists_of_classes(encoder, tmp_path):
    def labels(cells, label_type):
        path = write_reviews(tmp_path / "a.tsv", [("dull", cell) for cell in cells])
        data = Sentences("train", encoder, path, path, label_type=label_type)
        return data.classes, data.collate(data.samples)["labels"].tolist()

    assert labels(["0.1", "-2", "3,5", "1e-3"], "number") == (["label"], [0.1, -2, 3.5, 0.001])
    assert labels(["b|a", "", "['a', 'b']", "b"], "list") == (["a", "b"], [[1, 1], [0, 0], [1, 1], [0, 1]])
    for label_type, cell in ("number", "1,234"), ("number", "nan"), ("number", "3 kg"), ("list", "[0, 1, 0]"):
        with pytest.raises(ValueError, match="line 3"):
            labels(["1", cell], label_type)
