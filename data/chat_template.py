"""A chat as the tokens of a tokenizer's template, with those of the answers marked."""

import logging
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from balanced.utils.hugging_face import load_tokenizer

from .conversations import Chat, Message
from .settings import existing

Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]
# Of ordinary words, which need no new embedding. The prompt ends before the space, which belongs to the next token.
_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLACEHOLDER = "\ue000answer\ue001"  # private-use characters, which no text has
_PLACEHOLDER_ANSWER = {"role": "assistant", "content": _PLACEHOLDER}
log = logging.getLogger(__name__)


def chat_tokenizer(name: str, template: str | None = None) -> Any:
    """The tokenizer `name`, given a chat template and a padding token where it has none."""
    tokenizer = load_tokenizer(name, "data=chat")
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise ValueError(
            f"the tokenizer of {name} has no {'end token' if tokenizer.is_fast else 'tokenizer.json'}, which "
            "data=chat needs: set model.name to a causal language model that has one"
        )
    if template is not None:
        file = existing("data.template", template, "a file with a Jinja chat template")
        tokenizer.chat_template = file.read_text(encoding="utf-8-sig")
    elif not tokenizer.chat_template:
        opens = tokenizer.bos_token is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{ bos_token }}" * opens + _PLAIN
        log.info(
            "%s has no chat template, so chats are written as %r. The saved tokenizer has that template.",
            *(name, f"User: ...\nAssistant: ...{tokenizer.eos_token}\n"),
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
        log.info("%s has no padding token, so %s pads, and is masked there.", name, tokenizer.eos_token)
    return tokenizer


class ChatTemplate:
    """Tokenizes chats, and finds their answers."""

    def __init__(self, name: str, template: str | None) -> None:
        self.tokenizer = chat_tokenizer(name, template)
        self._end_of_turn = self._find_end_of_turn(name if template is None else f"data.template={template}")

    def encode(self, chat: Chat) -> tuple[Ids, Mask]:
        """A chat's tokens, and which of them belong to its answers."""
        source = self.tokenizer.get_chat_template(tools=chat.tools)
        if "tool_calls" not in source and any(message.get("tool_calls") for message in chat.messages):
            raise ValueError("it would leave out the tool_calls")
        text = self._render(chat.messages, chat.tools)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, mask = np.array(encoded["input_ids"], np.int32), np.ones(len(encoded["input_ids"]), bool)
        if tagged := _GENERATION_TAG.search(source):
            options = {
                "return_dict": True,
                "return_assistant_tokens_mask": True,
                "tokenizer_kwargs": {"verbose": False},
            }
            marks = self.tokenizer.apply_chat_template(chat.messages, tools=chat.tools, **options)["assistant_masks"]
            mask = np.array(marks, bool)
        if not tagged or len(chat.answers) < sum(message["role"] == "assistant" for message in chat.messages):
            starts, ends = np.array(encoded["offset_mapping"]).T
            spans = [self._span(chat, position, text) for position in chat.answers]
            mask &= np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
        if not mask.any():
            raise ValueError("it marks no token as an answer")
        return ids, mask

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        return str(
            self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=prompt, tokenize=False)
        )

    def _find_end_of_turn(self, owner: str) -> str:
        """What the template writes after an answer, up to its first special token. The model must learn to write it."""
        try:
            text = self._render([{"role": "user", "content": "Hi"}, _PLACEHOLDER_ANSWER])
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template of {owner} fails ({error}): give another with data.template") from None
        if _PLACEHOLDER not in text:
            raise ValueError(f"the chat template of {owner} leaves out the answers: give another with data.template")
        after = text.rpartition(_PLACEHOLDER)[2]
        ends = [
            after.index(token) + len(token)
            for token in self.tokenizer.get_added_vocab()
            if token.strip() and token in after
        ]
        return after[: min(ends, default=None)]

    def _span(self, chat: Chat, position: int, text: str) -> tuple[int, int]:
        """Where an answer lies in the chat's `text`, from a rendering with a placeholder in its stead.

        The lengths of shorter chats would not tell: many templates write the last turn differently from the others.
        """
        earlier, later = chat.messages[:position], chat.messages[position + 1 :]
        before, found, after = self._render([*earlier, _PLACEHOLDER_ANSWER, *later], chat.tools).partition(_PLACEHOLDER)
        if not found:
            raise ValueError(f"it leaves out message {position + 1}")
        start, end = _shared(before, text), len(text) - _shared(after[::-1], text[::-1])
        if text.startswith(prompt := self._render(earlier, chat.tools, prompt=True)):
            start = min(start, len(prompt))  # whatever follows the prompt is the model's to write
        return start, end + _shared(self._end_of_turn, text[end:])


def _shared(part: str, text: str) -> int:
    """How many characters both start with."""
    if text.startswith(part):
        return len(part)
    return next((i for i, (a, b) in enumerate(zip(part, text, strict=False)) if a != b), len(text))
