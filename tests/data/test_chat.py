"""data=chat: which tokens count under each kind of template, and what it says of a file."""

import json
import logging
import pickle

import pytest
from balanced.data.chat import Chats

from tests.support.language import CHATS, turns, write_causal_lm, write_chats

CHAT = [{"role": "system", "content": "Be brief."}, *turns("Yes?", "Yes", "Yes", "Oui, café 好")]
LOOP, PROMPT = "{% for m in messages %}", "{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
HEADER, TEXT = "[{{ m.role }}]\n", "{{ m.content }}<end>{{ '\\n' }}"
ANSWER = "{% if m.role == 'assistant' %}"
TEMPLATES = {
    "plain": LOOP + HEADER + TEXT + PROMPT,
    "generation tags": f"{LOOP}{HEADER}{ANSWER}{{% generation %}}{{{{ m.content }}}}<end>{{% endgeneration %}}"
    f"{{% else %}}{TEXT}{{% endif %}}{PROMPT}",
    "closes the chat": LOOP + HEADER + TEXT + PROMPT + "{% if not add_generation_prompt %}<end>{% endif %}",
    "system text in the last question": "{% for m in messages[1:] %}" + HEADER
    + "{% if m.role == 'user' and loop.revindex < 3 %}{{ messages[0].content }}{% endif %}" + TEXT + PROMPT,
    "prompt opens a thought": LOOP + HEADER + TEXT + PROMPT + "{% if add_generation_prompt %}<think>{% endif %}",
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_causal_lm(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def load(model, tmp_path):
    def chats(*records, template=None, **settings):
        path = write_chats(tmp_path / "a.jsonl", records)
        if template:
            (tmp_path / "t.jinja").write_text(template)
        return Chats("train", model, path, path, template and tmp_path / "t.jinja", **settings)

    return chats


def trained_on(data, index=0):
    labels = data[index]["labels"]
    return data.tokenizer.decode(labels[labels != -100])


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_answers_and_their_end_tokens_count(load, name):
    data = load(CHAT, template=TEMPLATES[name])
    assert data[0]["input_ids"].tolist() == data.tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert trained_on(data) == "Yes<end>Oui, café 好<end>"
    for record in {"prompt": CHAT[:-1], "completion": CHAT[-1:]}, [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]:
        assert trained_on(load(record, template=TEMPLATES[name])) == "Oui, café 好<end>"


def test_tool_calls_count_and_are_never_dropped_in_silence(load):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]}
    chat = [*turns("Time?"), call, {"role": "tool", "content": "noon"}, {"role": "assistant", "content": "Noon."}]
    template = LOOP + HEADER + "{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}" + TEXT + PROMPT
    assert trained_on(load(chat, template=template)) == "clock()<end>Noon.<end>"
    with pytest.raises(ValueError, match=r"line 1: .*tool_calls"):
        load(chat)


def test_a_tokenizer_without_a_template_or_padding_says_what_it_uses(load, caplog):
    with caplog.at_level(logging.INFO):
        data = pickle.loads(pickle.dumps(load(turns("Hi", "Hello"), turns("Hi", "Ho"))))
    assert "no chat template" in caplog.text and "no padding token" in caplog.text
    assert data.tokenizer.decode(data[0]["input_ids"]) == "User: Hi\nAssistant: Hello<end>\n"
    batch = data.collate([data[0], data[1]])
    assert (batch["labels"] != -100).sum(1).tolist() == [7, 4] and batch["attention_mask"].sum(1).tolist() == [27, 24]


def test_other_spellings_of_a_chat_give_the_same_tokens(load):
    data = load(
        turns("Hi", "Hello"),
        {"prompt": "Hi", "completion": "Hello"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        turns([{"type": "text", "text": "Hi"}], "Hello"),
    )
    assert len({str(data[i]) for i in range(4)}) == 1


def test_long_chats_are_named(load, caplog):
    data = load(turns("Hi", "Ho"), turns("Hi", "a" * 40), turns("b" * 40, "Ho"), max_length=24)
    assert [trained_on(data, i) for i in range(len(data))] == [" Ho<end>", " aaaa"]
    cut, dropped = caplog.messages
    assert "cut at data.max_length=24" in cut and "line(s) 2." in cut
    assert "left out" in dropped and "line(s) 3." in dropped
    assert len(load(turns("Hi", "a" * 200))[0]["input_ids"]) == 128  # the model's context
    with pytest.raises(ValueError, match=r"data\.max_length=129 .* 128"):
        load(CHAT, max_length=129)
    with pytest.raises(ValueError, match=r"reaches an answer within data\.max_length=5"):
        load(CHAT, max_length=5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [{"role": "user"', "not valid JSON"),
        ('"Hi"', "must be an object"),
        ('{"text": "Hi"}', "its keys are text"),
        ('{"messages": "Hi"}', "not a list"),
        ('{"messages": ["Hi"]}', "message 1"),
        ('{"messages": [{"role": "bot", "content": "Hi"}]}', "'bot'"),
        (json.dumps({"messages": turns("Hi")}), "nothing to train on"),
        (json.dumps({"messages": turns("Hi", None)}), "content of message 2"),
        (json.dumps({"messages": turns("Hi", " ")}), "is empty"),
        (json.dumps({"messages": turns("Hi", "\ud83d")}), "half of a character"),
    ],
)
def test_a_malformed_line_is_named(model, tmp_path, line, cause):
    good = json.dumps({"messages": CHAT})
    (path := tmp_path / "a.jsonl").write_text(f"{good}\n\n{line}\n{good}\n")
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*{cause}"):
        Chats("train", model, path, path)


def test_a_templates_own_refusal_names_the_line(load):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(ValueError, match=r"line 2: .*No system role"):
        load(turns("Hi", "Ho"), CHAT, template=template + TEMPLATES["plain"])


def test_a_tenth_is_held_out_and_repeats_stay_together(model, tmp_path):
    path = write_chats(tmp_path / "a.jsonl", CHATS * 2)
    train, val = ([str(ids) for ids, _ in Chats(part, model, path).samples] for part in ("train", "val"))
    assert (len(train), len(val)) == (38, 6) and set(train).isdisjoint(val)
    with pytest.raises(ValueError, match=r"data\.val_path"):
        Chats("train", model, write_chats(path, [CHAT, CHAT]))
