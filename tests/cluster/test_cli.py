"""The command line and the settings behind it."""

import json
import re
import socket
import subprocess
import sys
import tomllib
from dataclasses import fields

import pytest

from cluster.cli import main, parse
from cluster.cli.run_batch import _identity
from cluster.settings import ReplicaConfig, ServerConfig, load_settings
from cluster.yaml_files import GUARDS
from engine.config import EngineConfig
from engine.errors import StartupError
from tests.cluster.running import (
    ROOT,
    environment,
    free_port,
    greedy_tokens,
    quire,
    quire_serve,
    read_stream,
)


def settings_of(line):
    options = parse(["serve", *line.split()])
    del options["command"]
    return load_settings(options)


def test_help_lists_every_setting_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cluster", "serve", "--help"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    for kind in (EngineConfig, ReplicaConfig, ServerConfig):
        for setting in fields(kind):
            assert "--" + setting.name.replace("_", "-") in result.stdout
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.M))
    assert "argparse" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy", "fastapi", "pydantic"}


def test_vllms_flags_work_under_their_own_names(capsys):
    settings = settings_of(
        "org/model -tp 2 --max_model_len=4K --no-enable-prefix-caching --dtype half --port 9 "
        "--gpu-memory-utilization .5 --revision 123 --trust-remote-code --swap-space 4"
    )
    assert settings.server.port == 9
    assert settings.models[0].engine == EngineConfig(
        model="org/model",
        tensor_parallel_size=2,
        max_model_len=4096,
        enable_prefix_caching=False,
        dtype="half",
        gpu_memory_utilization=0.5,
        revision="123",
    )
    notes = capsys.readouterr().err
    assert "--trust-remote-code is not needed" in notes
    assert "--swap-space is not needed" in notes


def test_vllms_switches_are_taken_at_values_that_change_nothing(capsys, tmp_path):
    (path := tmp_path / "c.yaml").write_text("pipeline-parallel-size: 1\nenable_lora: false")
    settings = settings_of(
        "m -pp 1 --data-parallel-size=1 --no-enable-lora --cpu-offload-gb 0.0 "
        "--no-enable-prompt-embeds "
        f'--tokenizer-mode auto --no-trust-remote-code --allowed-methods ["*"] --config {path}'
    )
    assert settings.models[0].engine == EngineConfig(model="m")
    notes = capsys.readouterr().err
    assert "--pipeline-parallel-size is not needed" in notes
    assert "--no-enable-prompt-embeds is not needed" in notes


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("m --served-model-name a b", ("a", "b")),
        ("--served-model-name a m", ("a",)),
        ("--served-model-name a b m --port 1", ("a", "b")),
        ("--served-model-name a b --model m", ("a", "b")),
        ("m --served-model-name a --served-model-name b", ("a", "b")),
    ],
)
def test_a_model_may_have_several_names_and_may_follow_them(line, names):
    config = settings_of(line).models[0].engine
    assert (config.model, config.names, config.name) == ("m", names, "a")


@pytest.mark.parametrize("words", ['["http://a:1","https://b"]', "http://a:1 https://b"])
def test_origins_are_words_or_a_json_list(words):
    assert settings_of(f"m --allowed-origins {words}").server.origins == ("http://a:1", "https://b")


def test_the_version_is_the_projects(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == project["version"] + "\n"


@pytest.mark.parametrize(("text", "length"), [("25.6k", 25600), ("auto", None), ("-1", None)])
def test_a_length_is_read_as_vllm_reads_it(text, length):
    assert settings_of(f"m --max-model-len {text}").models[0].engine.max_model_len == length


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --enable-prompt-embeds", "--enable-prompt-embeds is not supported"),
        ("serve --max-model-length 5 m", "did you mean --max-model-len?"),
        ("serve m --data-parallel-size=2", "use --min-replicas"),
        ("serve m --tokenizer-mode slow", 'other than as "auto" or "hf"'),
        ("serve m --hf-overrides {{a}}", "hf_overrides is not valid JSON"),
        ("serve m --hf-overrides [1]", "hf_overrides can't be [1]"),
        ("serve m --allowed-origins http://a/", "with no path"),
        ("serve m --download-dir x", "use the Hub's own variable, HF_HUB_CACHE"),
        ("serve m n", "unexpected argument 'n'"),
        ("serve m --model n", "named twice"),
        ("serve", "name a model"),
        ("serve m --max-num-seqs many", "max_num_seqs can't be 'many'"),
        ("serve m --max-num-seqs 0", "max_num_seqs must be at least 1"),
        ("serve m --dtype int3", "dtype must be one of auto, bfloat16"),
        ("serve m --port 70000", "at most 65535"),
        ("serve m --host=", "host is empty"),
        ("serve m --api-key=", "api_key is empty"),
        ("serve m --target-load nan", "target_load must be above 0"),
        ("serve m --min-replicas 3 --max-replicas 2", "less than min_replicas"),
        ("serve m --standalone --min-replicas 2", "one replica of one model"),
        ("serve --config /no/such.yaml", "can't read /no/such.yaml"),
        ("run-batch -i /no/such -o - --model m", "/no/such"),
        ("run-batch -i a -o b --address auto --dtype half", "--dtype can't go with --address"),
        ("warmup /no/such", "not a folder"),
        ("status --address nonsense", "give 'auto', HOST:PORT"),
        ("status --address 127.0.0.1:{closed}", "can't use a Ray cluster"),
        ("chat --url 127.0.0.1:{closed}", "start `quire serve`"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys, monkeypatch):
    monkeypatch.setattr("cluster.logs.logger.handlers", [None])  # Leave logging as it is.
    with pytest.raises(SystemExit) as ending:
        main(line.format(closed=free_port()).split())
    code = ending.value.code
    (said,) = (code if isinstance(code, str) else capsys.readouterr().err).splitlines()
    assert message in said


def test_flags_override_a_models_entry_which_overrides_the_top_level(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "max-num-seqs: 8\nblock_size: 4\nport: 1\ntrust-remote-code: true\n"
        "models:\n- {model: a, max_num_seqs: 16, block_size: 2}\n- {model: b, min_replicas: 0}"
    )
    settings = settings_of(f"--config {path} --block-size 32")
    found = [
        (m.engine.max_num_seqs, m.engine.block_size, m.replicas.min_replicas)
        for m in settings.models
    ]
    assert (found, settings.server.port) == ([(16, 32, 1), (8, 32, 0)], 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmax_replica: 2", "unknown setting 'max_replica'; did you mean max_replicas"),
        ("models: [{model: a, port: 1}]", "move it to the top level"),
        ("models: [{model: a}, {model: a}]", "two models are named 'a'"),
        ("models: [{model: a}, {model: b, served_model_name: [c, a]}]", "are named 'a'"),
        ("model: a\npipeline_parallel_size: 2", "other than as 1; use tensor_parallel_size"),
        ("models: [a]", "name: value"),
        ("models: []", "must be a list"),
        ("model: a\nenforce_eager: 2", "enforce_eager can't be 2"),
        ("model: a\nmax_num_seqs: true", "max_num_seqs can't be True"),
        ("model: a\nmax-num-seqs: 1\nmax_num_seqs: 2", "sets max_num_seqs twice"),
        ("model: [", "not valid YAML"),
    ],
)
def test_a_wrong_file_is_refused(text, message, tmp_path):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        load_settings({"config": str(path)})


def test_a_wrong_model_or_a_busy_port_is_refused_before_ray_starts(checkpoints, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        cases = {
            "is not a folder": ["/no/such", "--port", 0],
            "mamba": [tmp_path, "--port", 0],
            "choose another --port": [checkpoints[0], "--port", busy.getsockname()[1]],
            "1, 2": [checkpoints[0], "--port", 0, "-tp", 3],
        }
        for message, words in cases.items():
            result = quire("serve", *words)
            (said,) = result.stderr.splitlines()
            assert (result.returncode, message in said) == (1, True), said


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_too_little_memory_gets_one_line(checkpoints):
    flags = ["--port", 0, "--device", "cpu", "--gpu-memory-utilization", 1e-7]
    result = quire("serve", checkpoints[0], *flags)
    assert result.returncode == 1
    assert re.fullmatch(r"(\d\d:.*\n)+quire: .*gpu_memory_utilization.*\n", result.stderr)


def test_standalone_serves_without_ray(checkpoints):
    with quire_serve(checkpoints[0], "--standalone", "--device", "cpu") as server:
        _, tokens = read_stream(server, {"prompt": [5, 6], "max_tokens": 5})
        assert tokens == greedy_tokens(checkpoints[0], [5, 6], 5)
        assert server.running.processes("ray::") == []
        assert server.running.stop() == 0


def test_doctor_says_whether_a_model_fits(checkpoints, tmp_path, capsys):
    with open(f"{checkpoints[0]}/config.json") as file:
        huge = json.load(file) | {"intermediate_size": 2**32}
    (tmp_path / "config.json").write_text(json.dumps(huge))
    for model, code, finding in [
        (checkpoints[0], 0, r"^ok +memory"),
        (str(tmp_path), 1, r"^FAIL +memory +a rank's weights take 6144\.0 of"),
        ("/no/such", 1, r"^FAIL +model .* not a folder"),
    ]:
        with pytest.raises(SystemExit) as ending:
            main(["doctor", model, "--device", "cpu", "--skip-tokenizer-init"])
        assert re.search(finding, capsys.readouterr().out, re.M)
        assert ending.value.code == code


def test_run_batch_resumes_no_other_checkpoint_under_the_same_name(checkpoints, tmp_path):
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"}}
    (tmp_path / "in").write_text(json.dumps(line))
    usual = ["run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--served-model-name", "m"]
    assert quire(*usual, checkpoints[0], "--device", "cpu").returncode == 0
    assert quire(*usual, checkpoints[0] + "/").returncode == 0
    for other in ([checkpoints[1]], [checkpoints[0], "--revision", "next"]):
        assert "something other than this input's results" in quire(*usual, *other).stderr


def test_a_checkpoint_is_known_by_its_folder_and_not_by_how_it_is_typed(tmp_path, monkeypatch):
    names = []
    for run, typed in (("a", "last"), ("a", "./last/"), ("b", "last")):
        (tmp_path / run / "last").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / run)
        names.append(_identity(EngineConfig(model=typed)))
    assert names[0] == names[1] != names[2]


def test_a_blank_key_in_a_file_leaves_the_environments_key_on(tmp_path, monkeypatch):
    monkeypatch.setenv("QUIRE_API_KEY", "secret")
    (path := tmp_path / "c.yaml").write_text("model: a\napi_key:")
    assert load_settings({"config": str(path)}).server.api_key == "secret"


@pytest.mark.parametrize("line", ["api_key: #Xy7q", "api_key: ' '", *(f"{n}:" for n in GUARDS)])
def test_a_blank_key_in_a_file_stops_the_start(tmp_path, line):
    (path := tmp_path / "c.yaml").write_text(f"model: a\n{line}")
    with pytest.raises(StartupError, match=f"{line.split(':')[0]} is empty"):
        load_settings({"config": str(path)})


@pytest.mark.parametrize("variable", ["QUIRE_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_counts_and_may_not_be_blank(monkeypatch, variable):
    monkeypatch.setenv(variable, "secret")
    assert load_settings({"model": "a"}).server.api_key == "secret"
    monkeypatch.setenv(variable, "")
    with pytest.raises(StartupError, match=f"{variable} is empty"):
        load_settings({"model": "a"})
