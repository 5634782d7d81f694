"""Reads the YAML files that users write."""

from pathlib import Path
from typing import Any

import yaml

from engine.config import repeated
from engine.errors import StartupError

# Left blank by a slip, these would leave a server open.
GUARDS = ("api_key", "api_keys_file", "admin_key", "weights_root", "ssl_certfile", "ssl_keyfile")


def read_yaml(path: str, *, is_secret: bool = False) -> Any:
    """A secret file's values all stay text, as `0123` and `no` must, and no error quotes it."""
    base: Any = yaml.BaseLoader if is_secret else yaml.SafeLoader

    class Loader(base):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            names = [str(key.value).replace("-", "_") for key, _ in node.value]
            if twice := repeated(names):
                raise StartupError(f"{path} sets {twice[0]} twice in one place; keep one")
            mapping = super().construct_mapping(node, deep)
            for name, (key, value) in zip(names, node.value, strict=True):
                if name in GUARDS and value.value == "":  # Which is not to say null.
                    mapping[key.value] = ""
            return mapping

    try:
        return yaml.load(Path(path).expanduser().read_bytes(), Loader) or {}
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        if is_secret:
            mark = getattr(error, "problem_mark", None)
            cause = f"see line {mark.line + 1}" if mark else "it is not text"
        raise StartupError(f"{path} is not valid YAML: {cause}") from None
