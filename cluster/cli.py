"""The `quire` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import MISSING, fields
from importlib import import_module
from typing import NoReturn

from cluster.settings import ReplicaConfig, ServerConfig, choices_of, suggestion
from engine.config import EngineConfig
from engine.errors import EngineError, RequestError, StartupError

SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}

# vLLM's flags that change nothing here: whether each takes a value, and why it isn't needed.
NEEDLESS_FLAGS = {
    "--trust-remote-code": (False, "no code from a model's files ever runs"),
    "--enable-auto-tool-choice": (False, "tool calls are always on"),
    "--enable-chunked-prefill": (False, "prefill is always chunked"),
    "--enable-prompt-tokens-details": (False, "usage always reports cached tokens"),
    "--async-scheduling": (False, "scheduling always overlaps the model"),
    "--disable-log-requests": (False, "a request's text is never logged"),
    "--disable-log-stats": (False, "figures go to /metrics only"),
    "--disable-custom-all-reduce": (False, "ranks always use NCCL's"),
    "--distributed-executor-backend": (True, "ranks are always Ray actors"),
    "--guided-decoding-backend": (True, "there is one grammar engine"),
    "--reasoning-parser": (True, "text in <think> tags is always returned as reasoning"),
    "--swap-space": (True, "a preempted sequence is recomputed"),
}
INSTEAD = {
    "--data-parallel-size": "--min-replicas",
    "--pipeline-parallel-size": "--tensor-parallel-size, which can span nodes",
    "--ssl-certfile": "a TLS proxy in front",
    "--ssl-keyfile": "a TLS proxy in front",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(sys.argv[1:] if argv is None else argv)
    command = import_module(f"cluster.commands.{options.pop('command').replace('-', '_')}")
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
        known = [flag for flag in command._option_string_actions if flag not in NEEDLESS_FLAGS]
        advice = f"; use {INSTEAD[word]}" if word in INSTEAD else suggestion(word, known)
        command.error(f"{word} is not supported{advice}")
    if (model := options.pop("MODEL", None)) and options.setdefault("model", model) != model:
        command.error("the model is named twice")
    for flag, (_, reason) in NEEDLESS_FLAGS.items():
        if options.pop(flag, None) is not None:
            print(f"quire: {flag} is not needed: {reason}", file=sys.stderr)
    return options


def _dashed(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _build_parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="quire", description="A fast, exact and small LLM serving cluster.")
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
    warmup = command("warmup", "Build a model's GPU kernels ahead of time.", "MODEL [options]")
    for with_engine in (serve, batch, doctor, warmup):
        _add_settings(with_engine, "engine", EngineConfig)
        with_engine.add_argument("MODEL", nargs="?", default=None, help="The same as --model.")
        for flag, (has_value, _) in NEEDLESS_FLAGS.items():
            action = "store" if has_value else "store_true"
            with_engine.add_argument(flag, dest=flag, action=action, help=argparse.SUPPRESS)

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
        flags = ["--" + setting.name.replace("_", "-"), *SHORT_FLAGS.get(setting.name, [])]
        text = setting.metadata["help"].replace("%", "%%")
        if setting.default not in (None, MISSING) and setting.default is not False:
            text += f" Default: {setting.default}."
        if setting.type in (bool, bool | None):
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        else:
            is_number = setting.type in (int, float, int | None, float | None)
            metavar = "|".join(choices_of(setting)) or ("N" if is_number else "TEXT")
            group.add_argument(*flags, metavar=metavar, help=text)
