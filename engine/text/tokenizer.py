"""The front end's tokenizer: text to ids and back, and conversations to text."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.text import chat, windows
from engine.text.dialect import Dialect
from engine.text.files import TokenizerFiles
from engine.text.spelling import spelling_of
from engine.text.tiktoken_files import load_tiktoken

MOST_DIALECTS = 8


class Tokenizer:
    """Thread-safe. Encoding releases the GIL, so a long text holds up no other thread."""

    def __init__(
        self,
        pretrained: Any,
        chat_template: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`variables` are the template's, where a request doesn't set them."""
        self._pretrained = pretrained  # transformers' tokenizer, which renders the templates.
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._spelling = spelling_of(self._backend, skip_special_tokens=False)
        templates = chat_template or pretrained.chat_template
        self._templates = templates if isinstance(templates, dict) else {"default": templates}
        self.chat_template: str | None = self._templates.get("tool_use", self._templates["default"])
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.eos_id: int | None = pretrained.eos_token_id
        self.special_ids = self._spelling.special_ids
        self._variables = dict(variables or {})
        self._dialects: dict[str, Dialect] = {}  # By template, the latest few.

    @classmethod
    def load(cls, config: EngineConfig) -> "Tokenizer":
        """Reads the tokenizer's files, and runs no code that comes with them."""
        try:
            template = read_template(config.chat_template)
        except RequestError as error:
            raise StartupError(str(error)) from None
        name = config.tokenizer or config.model
        revision = None if config.tokenizer else config.revision
        try:
            pretrained = _load_pretrained(name, revision)
            tokenizer = cls(pretrained, template, config.default_chat_template_kwargs)
            # Given only a config, transformers makes up a tokenizer of special tokens alone.
            if tokenizer.size <= len(tokenizer.special_ids) + 1:
                raise FileNotFoundError("it has no tokenizer files")
        except Exception as error:  # Each file format fails in its own way.
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(
                f"can't load a tokenizer from {name} ({cause:.200}); name one with tokenizer, "
                "or set skip_tokenizer_init to work with token ids"
            ) from error
        try:
            chat.check_variables(pretrained, config.default_chat_template_kwargs or {})
        except RequestError as error:
            raise StartupError(f"default_{error}") from None
        if template:
            tokenizer._check_template_syntax()
        return tokenizer

    def _check_template_syntax(self) -> None:
        try:
            self.render_chat([{"role": "user", "content": "Hi"}])
        except RequestError as error:  # Any other fault may depend on the conversation.
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"chat_template is not valid Jinja; line {cause.lineno}: {cause.message}"
                ) from None

    @cached_property
    def json(self) -> str:
        """The `tokenizers` serialisation."""
        return self._backend.to_str()

    @cached_property
    def users_copy(self) -> Any:
        """transformers' tokenizer. A call with padding or truncation would change our own."""
        return copy.deepcopy(self._pretrained)

    @cached_property
    def token_texts(self) -> list[str]:
        """Each id's own text. A part of a character reads as U+FFFD."""
        return [self._spelling[id].decode(errors="replace") for id in range(self.size)]

    def token_name(self, id: int) -> str:
        """As the vocabulary spells it, such as `Ġthe`."""
        return self._backend.id_to_token(id)

    def token_bytes(self, id: int) -> bytes:
        """The token's true bytes; none for an id past `size`."""
        return self._spelling[id]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with _refusing_bad_text():
            (encoding,) = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        return encoding.ids

    def encode_in_parts(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """The ids of `encode`, with memory for one part of the text at a time."""
        if len(text) <= windows.WINDOW:
            yield self.encode(text, add_special_tokens)
            return
        sample = self._backend.encode("a", add_special_tokens=add_special_tokens)
        own = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
        yield sample.ids[: own[0]]
        with _refusing_bad_text():
            yield from windows.encode_in_windows(self._backend, text)
        yield sample.ids[own[-1] + 1 :]

    def token_starts(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode` begins in the text. A BOS or EOS takes no room."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        starts = []
        reached = 0
        for id, (start, end), is_added in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            # Some tokenizers leave a token's leading spaces out of its offsets.
            if start > reached and self._spelling[id][:1].isspace():
                start = reached + len(text[reached:start].rstrip())
            starts.append(reached if is_added else start)
            reached = max(reached, end)
        return starts

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens)[0]

    def dialect(self, chat_template: str | None = None) -> Dialect:
        """Of `chat_template`, or of the model's own."""
        template = chat_template or self.chat_template or ""
        if (dialect := self._dialects.get(template)) is None:
            dialect = _dialect(self._pretrained, template)
            known = [*self._dialects.items(), (template, dialect)]
            self._dialects = dict(known[-MOST_DIALECTS:])  # A new dict, so threads need no lock.
        return dialect

    def render_as_given(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        """With any roles, such as a reranker's. It is empty if the template refuses them."""
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        return chat.try_render(self._pretrained, self._templates["default"], messages, **variables)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a conversation. Encode it without special tokens: it has its own."""
        template = chat_template or (self.chat_template if tools else self._templates["default"])
        if not template:
            raise RequestError(
                "this model has no chat template; start it with chat_template (--chat-template), "
                "or send a plain prompt",
                "messages",
            )
        return chat.render(
            self._pretrained,
            self.dialect(template),
            messages,
            tools,
            self._variables | dict(chat_template_kwargs or {}),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )


def _load_pretrained(name: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    files = TokenizerFiles(name, revision)
    if (converted := load_tiktoken(files)) is not None:
        return converted
    # Mistral-Small-3.1's tokenizer.json cuts words by another pattern than it was trained with.
    is_mistral3 = files.read_json("config.json").get("model_type") == "mistral3"
    repairs = {"fix_mistral_regex": True} if is_mistral3 else {}
    # With mistral-common installed, a tekken.json would give a class of that library.
    pretrained = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=False, mistral_format=False, **repairs
    )
    if not pretrained.chat_template:  # A model that sees images may leave it to its processor.
        pretrained.chat_template = files.read_json("chat_template.json").get("chat_template")
    return pretrained


def _dialect(pretrained: Any, template: str) -> Dialect:
    render = partial(chat.try_render, pretrained, template)
    return Dialect(template, render, pretrained.get_added_vocab())


@contextmanager
def _refusing_bad_text() -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeError) as error:
        raise RequestError("the prompt is not valid Unicode text", "prompt") from error


def read_template(setting: str | None) -> str | None:
    """A `chat_template` is the template itself, or a file that holds it."""
    if setting is None:
        return None
    if "{{" in str(setting) or "{%" in str(setting):
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError, TypeError):
        raise RequestError(
            f"chat_template {setting!r:.200} is neither a file in UTF-8 nor a Jinja template",
            "chat_template",
        ) from None
