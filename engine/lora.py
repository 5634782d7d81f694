"""How a Python caller names a LoRA adapter."""

import os
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

from engine.errors import RequestError


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in PEFT's format: a folder or Hub name, or else a config with its tensors."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike = ""
    base_model_name: str | None = None  # A note for the caller, as in vLLM.
    _: KW_ONLY
    load_inplace: bool = False  # Read it again, and replace what has this name or id.
    peft_config: Any = field(default=None, repr=False, compare=False)  # A `LoraConfig` or a dict.
    lora_tensors: Any = field(default=None, repr=False, compare=False)  # A mapping, or pairs.

    def __post_init__(self) -> None:
        number = self.lora_int_id
        if not isinstance(number, Integral) or isinstance(number, bool) or not 0 < number < 2**63:
            raise RequestError(f"lora_int_id must be 1 or more; got {number!r:.40}", "lora_int_id")
        if not isinstance(self.lora_path, str | os.PathLike):
            raise RequestError("lora_path must be a folder or a Hub name", "lora_path")
        object.__setattr__(self, "lora_int_id", int(number))
        object.__setattr__(self, "lora_path", os.fsdecode(self.lora_path))
        check_name(self.lora_name)
        parts = [part is not None for part in (self.peft_config, self.lora_tensors)]
        if parts != [not self.lora_path] * 2:
            raise RequestError(
                "give either lora_path, or peft_config and lora_tensors", "lora_path"
            )

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return str(self.lora_path)


def check_name(name: Any) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise RequestError(f"lora_name must be printable text; got {name!r:.40}", "lora_name")
