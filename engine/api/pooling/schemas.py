"""The bodies of /v1/embeddings, /score and /v1/rerank."""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, model_validator

from engine.api.limits import MAX_PROMPTS, check_limit
from engine.api.openai.schemas import Body, Fields, Int32, Items, Object

LISTS = ("input", "queries", "documents", "text_1", "text_2")


class Pooled(Body):
    """A body whose prompts are read, and not continued."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "activation": (True,), "add_special_tokens": (True,), "chat_template": (),
        "chat_template_kwargs": ({},), "embed_dtype": ("float32",),
        "endianness": ("little", "native"), "max_chunks_per_doc": (), "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,), "messages": (), "normalize": (True,), "rank_fields": (),
        "stream": (False,), "use_activation": (True,),
    }  # fmt: skip
    stream: ClassVar[bool] = False

    truncate_prompt_tokens: Int32 | None = None
    truncation_side: Literal["left", "right"] = "right"
    priority: Int32 = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @model_validator(mode="before")
    @classmethod
    def _count_texts(cls, fields: Object) -> Object:
        for name in LISTS:
            texts = fields.get(name)
            if isinstance(texts, list) and texts and not isinstance(texts[0], int):
                check_limit(name, f"entries in {name}", len(texts), MAX_PROMPTS)
        return fields


class Embeddings(Pooled):
    input: str | Items[str] | Items[int] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Score(Pooled):
    queries: str | Items[str] = Field(validation_alias=AliasChoices("queries", "text_1"))
    documents: str | Items[str] = Field(validation_alias=AliasChoices("documents", "text_2"))
    instruction: str | None = None
    encoding_format: Literal["float"] = "float"


class Document(Fields):
    text: str


class Rerank(Pooled):
    query: str
    documents: Items[str | Document]
    top_n: int = Field(0, ge=0)  # 0 is all.
    return_documents: bool = True
    instruction: str | None = None
