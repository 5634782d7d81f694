"""The `quire` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from cluster.setting_values import NUMBERS, choices_of
from cluster.settings import ReplicaConfig, ServerConfig
from engine.config import EngineConfig, Words, is_object
from engine.errors import EngineError, RequestError, StartupError
from engine.frontend.vllm_names import VLLM_ONLY, advice, takes_value, why_needless

SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(sys.argv[1:] if argv is None else argv)
    command = import_module(f"cluster.cli.{options.pop('command').replace('-', '_')}")
    try:
        command.run(options)
    except (StartupError, EngineError, RequestError) as error:
        sys.exit(f"quire: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        sys.exit(141)


def parse(argv: Sequence[str]) -> dict:
    """The subcommand and the options that were given; defaults are left to the settings."""
    parser, commands = _build_parser()
    namespace, rest = parser.parse_known_args([_dashed(word) for word in argv])
    options = vars(namespace)
    command = commands[options["command"]]
    if rest:
        word = next((word for word in rest if word.startswith("-")), rest[0]).partition("=")[0]
        if not word.startswith("-"):
            command.error(f"unexpected argument {word!r}")
        known = {_name(flag) for flag in command._option_string_actions if flag[:2] == "--"}
        ending = advice(_name(word), known - VLLM_ONLY, as_flags=True)
        command.error(f"{word} is not supported{ending}")
    _gather_words(options)
    if (model := options.pop("MODEL", None)) and options.setdefault("model", model) != model:
        command.error("the model is named twice")
    for name in sorted(VLLM_ONLY & options.keys()):
        value = options.pop(name)
        try:
            reason = why_needless(name, value, as_flags=True)
        except StartupError as error:
            command.error(str(error))
        given = _flag(f"no_{name}" if value is False else name)
        print(f"quire: {given} is not needed: {reason}", file=sys.stderr)
    return options


def _gather_words(options: dict) -> None:
    """A flag that takes several words also swallows a MODEL that follows it."""
    for name, groups in list(options.items()):
        if not isinstance(groups, list):
            continue
        # After its served name, a MODEL overrides the one in a file.
        sources = ["MODEL", "model"] + ([] if name == "served_model_name" else ["config"])
        for group in groups:
            if len(group) > 1 and not any(map(options.get, sources)):
                options["MODEL"] = group.pop()
        words = [word for group in groups for word in group]
        options[name] = words[0] if len(words) == 1 else words


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _build_parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="quire", description="A fast, exact and small LLM serving cluster.")
    parser.add_argument("-v", "--version", action="version", version=version("quire"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, usage: str | None = None) -> Parser:
        return commands.add_parser(
            name,
            help=text,
            description=text,
            usage=usage and f"quire {name} {usage}",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    serve = command("serve", "Serve models over OpenAI's API.", "[MODEL] [options]")
    serve.add_argument("--config", metavar="FILE", help="A YAML file; flags override it.")
    serve.add_argument("--standalone", action="store_true", help="One replica, without Ray Serve.")
    _add_settings(serve, "server", ServerConfig)
    _add_settings(serve, "replicas", ReplicaConfig)

    batch = command(
        "run-batch", "Answer a file in OpenAI's batch format.", "-i IN -o OUT [options]"
    )
    batch.add_argument("-i", "--input-file", required=True, help="Requests; - for standard input.")
    batch.add_argument("-o", "--output-file", required=True, help="Results; a rerun resumes them.")
    batch.add_argument(
        "--address", help="Use a running cluster's replicas: 'auto' or ray://HOST:PORT."
    )

    doctor = command("doctor", "Check this machine, and that a model fits it.", "[MODEL] [options]")
    doctor.add_argument(
        "--card-gib",
        type=float,
        metavar="N",
        help="Fit the model to GPUs with this much memory each, in place of this machine's.",
    )
    doctor.add_argument(
        "--ranks", type=int, metavar="N", help="Also run collectives and a small model on N ranks."
    )
    doctor.add_argument(
        "--timeout-s", type=float, metavar="N", help="For each trial of --ranks. Default: 300."
    )
    warmup = command("warmup", "Build a model's GPU kernels ahead of time.", "MODEL [options]")
    for with_engine in (serve, batch, doctor, warmup):
        _add_settings(with_engine, "engine", EngineConfig)
        with_engine.add_argument("MODEL", nargs="?", default=None, help="The same as --model.")
        for name in sorted(VLLM_ONLY):
            action: Any = "store" if takes_value(name) else argparse.BooleanOptionalAction
            flags = [_flag(name), *SHORT_FLAGS.get(name, [])]
            with_engine.add_argument(*flags, action=action, help=argparse.SUPPRESS)

    status = command("status", "Show a cluster's models, replicas and load.")
    status.add_argument("--address", default="auto", help="'auto', HOST:PORT or ray://HOST:PORT.")

    chat = command("chat", "Talk to a running server.")
    chat.add_argument("--url", default="http://127.0.0.1:8000", help="Default: %(default)s.")
    chat.add_argument("--model", "--model-name", help="Default: the server's first.")
    chat.add_argument("--api-key", help="Default: $QUIRE_API_KEY.")
    chat.add_argument("--system-prompt", help="A system message to start with.")
    chat.add_argument("--max-tokens", type=int, help="The longest answer.")
    chat.add_argument("-q", "--quick", metavar="MESSAGE", help="Send one message and exit.")
    return parser, commands.choices


def _add_settings(parser: Parser, title: str, kind: type) -> None:
    group = parser.add_argument_group(title)
    for setting in fields(kind):
        flags = [_flag(setting.name), *SHORT_FLAGS.get(setting.name, [])]
        text = setting.metadata["help"].replace("%", "%%")
        if setting.default not in (None, MISSING) and setting.default is not False:
            text += f" Default: {setting.default}."
        if setting.type in (bool, bool | None):
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        elif setting.type == Words:
            group.add_argument(*flags, action="append", nargs="+", metavar="TEXT", help=text)
        elif is_object(setting):
            group.add_argument(*flags, metavar="JSON", help=text)
        else:
            metavar = "|".join(choices_of(setting)) or ("N" if setting.type in NUMBERS else "TEXT")
            group.add_argument(*flags, metavar=metavar, help=text)
