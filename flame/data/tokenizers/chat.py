"""Conversations as ids through a chat template, and which of the ids are the assistant's."""

import datetime
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from flame.data.tokenizers.tokenizer import Tokenizer, private_backend, without_surrogates
from flame.errors import UserError

Message = dict[str, Any]
# Where a turn's characters begin and end in a rendered conversation.
Turn = tuple[int, int]

TEMPLATE_FILE = "chat_template.jinja"
# For templates that print the date. With today's, a resumed run would see other tokens.
DATE = datetime.date(2024, 7, 26)
_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_PROBE = ("Q1q", "A1a", "Q2q", "A2a")
_PRIVATE_USE = 0xF0000


class Rejected(Exception):
    """What the template has against one conversation."""


@dataclass(frozen=True)
class _Form:
    """How a template frames the assistant's turns."""

    header: str
    # The special token that ends a turn, and the one that ends the last.
    end: str
    last_end: str
    # The one that opens the next message, if there is one.
    opener: str | None


class ChatTemplate:
    """Threads share one."""

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer, library = tokenizer, tokenizer.as_transformers()
        self._templates = template or library.chat_template
        if not self._templates:
            raise UserError(
                f"Conversations need a chat template, and the tokenizer {tokenizer.name} has none. "
                "Give one as training.chat_template."
            )
        if (backend := private_backend(library)) is None:
            raise UserError(f"Conversations need a tokenizer.json, which {tokenizer.name} lacks.")
        self._names = library.special_tokens_map
        self._backend = backend
        backend.encode_special_tokens = False  # The template's are to become tokens.
        backend.post_processor = None  # It may trim the offsets.
        added = backend.get_added_tokens_decoder().items()
        self._specials = {id_: token.content for id_, token in added if token.special}
        self._unknown = library.unk_token_id
        self._special = _any_of(list(self._specials.values()))
        self._form = self._probe()
        self._reserved = _any_of([*self._specials.values(), self._form.header])
        self.stop_id = next(i for i, text in self._specials.items() if text == self._form.last_end)

    def encode(
        self, messages: list[Message], tools: Any, trained: Sequence[bool] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which carry loss: all, or those of the assistant's `trained` turns."""
        text, marks, restore = self._render_escaped(messages, tools, is_prompt=False)
        ids, offsets = self._tokenise(text, restore)
        has_loss = np.full(len(ids), trained is None)
        if trained is not None:
            turns = [self._with_end(text, *mark) for mark in marks] or self._find_turns(text)
            if len(turns) != len(trained) and not (marks and all(trained)):
                raise Rejected(
                    f"the chat template shows {len(turns)} assistant turns for its "
                    f"{len(trained)} (mark them in the template with {{% generation %}})"
                )
            for number, (start, end) in enumerate(turns):
                if all(trained) or trained[number]:
                    has_loss |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
        return ids, has_loss

    def prompt(self, messages: list[Message]) -> list[int]:
        """Up to where the assistant's answer begins."""
        text, _, restore = self._render_escaped(messages, None, is_prompt=True)
        return self._tokenise(text, restore)[0].tolist()

    def _render(
        self, messages: list[Message], tools: Any, is_prompt: bool
    ) -> tuple[str, list[Turn]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._templates
        if isinstance(template, dict):
            template = template["tool_use" if tools and "tool_use" in template else "default"]
        template = _TODAY.sub(lambda call: json.dumps(DATE.strftime(call[2])), template)
        try:
            rendered: Any = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask=bool(_MARKS_TURNS.search(template)),
                add_generation_prompt=is_prompt,
                **self._names,
            )
        except Exception as error:  # A template is a program.
            raise Rejected(f"the chat template fails: {error}") from None
        (text,), marks = rendered
        return text, marks[0] if marks else []

    def _render_escaped(
        self, messages: list[Message], tools: Any, is_prompt: bool
    ) -> tuple[str, list[Turn], dict[int, str]]:
        """Where a message spells a special token or the header, its first letter has a stand-in.

        What is left of those in the text is the template's. The table puts the letters back.
        """
        whole = json.dumps([messages, tools], ensure_ascii=False, default=str)
        unused = (letter for letter in map(chr, count(_PRIVATE_USE)) if letter not in whole)
        stand_ins: dict[str, str] = {}

        def hide(match: re.Match[str]) -> str:
            if match[0][0] not in stand_ins:
                stand_ins[match[0][0]] = next(unused)
            return stand_ins[match[0][0]] + match[0][1:]

        def escaped(value: Any) -> Any:
            if isinstance(value, dict):
                return {escaped(name): escaped(entry) for name, entry in value.items()}
            if not isinstance(value, str):
                return list(map(escaped, value)) if isinstance(value, list) else value
            value, found = without_surrogates(value), 1
            while found:  # Spellings may overlap.
                value, found = self._reserved.subn(hide, value)
            return value

        messages = [escaped(message) | {"role": message["role"]} for message in messages]
        text, marks = self._render(messages, escaped(tools), is_prompt)
        for message in messages:
            words = re.findall("[A-Za-z0-9]+", message.get("content", "")[-200:])
            if message["role"] not in ("user", "assistant") and words and words[-1] not in text:
                raise Rejected(f"the chat template leaves out its {message['role']} message")
        return text, marks, {ord(stand_in): letter for letter, stand_in in stand_ins.items()}

    def _tokenise(self, escaped: str, restore: dict[int, str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and where each begins and ends."""
        text = escaped.translate(restore) if restore else escaped
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        for at in reversed(range(len(ids))):
            special, (start, end) = self._specials.get(ids[at]), offsets[at]
            if special is None or special in escaped[start:end]:
                continue
            # The unknown token also stands for letters that the tokenizer lacks.
            if ids[at] != self._unknown or special in text[start:end]:
                ids[at : at + 1] = plain = list(self._tokenizer.encode([text[start:end]])[0])
                offsets[at : at + 1] = [(start, end)] * len(plain)
        return np.array(ids, dtype=np.int32), np.array(offsets).reshape(-1, 2)

    def _find_turns(self, text: str) -> list[Turn]:
        form, turns = self._form, []
        # A turn that calls a tool may end in another token than the usual one.
        closer = f"(?<={re.escape(form.end)})|(?<={re.escape(form.last_end)})|\\Z"
        ending = re.compile(closer + (f"|(?={re.escape(form.opener)})" if form.opener else ""))
        for header in re.finditer(re.escape(form.header), text):
            found = ending.search(text, header.end() + 1)
            turns.append((header.end(), found.end() if found else len(text)))
        return turns

    def _with_end(self, text: str, start: int, end: int) -> Turn:
        """Some templates leave the end token out of their mark."""
        rest = text[end:].lstrip()
        is_left_out = rest.startswith(self._form.end) and self._form.end not in text[start:end]
        return start, len(text) - len(rest) + len(self._form.end) if is_left_out else end

    def _probe(self) -> _Form:
        roles = ("user", "assistant") * 2
        messages = [{"role": r, "content": c} for r, c in zip(roles, _PROBE, strict=True)]
        try:
            whole = self._render(messages, None, is_prompt=False)[0]
            closed, asking = (self._render(messages[:1], None, each)[0] for each in (False, True))
        except Rejected as error:
            raise UserError(
                f"On a plain conversation, {error}. Check training.chat_template."
            ) from None
        if not (parts := re.search("(.*)".join([*_PROBE, ""]), whole, re.DOTALL)):
            raise UserError("The chat template leaves out messages. Check training.chat_template.")
        before, after, _, last = parts.groups()
        closed, asking = (text.partition(_PROBE[0])[2] for text in (closed, asking))
        # What a prompt adds beyond this, such as an open <think>, is not in a finished turn.
        opening = before if asking == closed else _common_start(before, asking)
        header = opening.removeprefix(_common_start(closed, opening))
        end, *openers = self._special.findall(after) or [None]
        if end is None or not opening.strip():
            raise UserError(
                "The chat template must open the assistant's turn with some text, and end it with "
                f"a special token of {self._tokenizer.name}, but it has {before!r} and {after!r}. "
                "In training.chat_template, end the turn with {{ eos_token }}."
            )
        last_end = next(iter(self._special.findall(last)), end)
        return _Form(
            header if header.strip() else opening.strip(), end, last_end, next(iter(openers), None)
        )


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071
