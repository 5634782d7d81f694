"""`quire doctor`'s settings on a GPU, and its trials of several ranks."""

import re
from functools import partial

import psutil
import pytest
import torch

from cluster.cli import main
from cluster.trials import collectives
from cluster.trials.collectives import COLLECTIVES, Team, check_collectives, try_collectives
from cluster.trials.deadline import TrialFailed, run_together
from cluster.trials.scores import compare_scores, write_model
from engine import EngineConfig
from engine.models.parallel import Group
from engine.runtime.worker import Worker
from tests.cluster import jobs
from tests.cluster.running import eventually, quire
from tests.models.harness import edit_config
from tests.tiny import save_tiny

GPU_SETTINGS = [["--kv-cache-dtype", "fp8"], ["--deterministic"]]


def doctor(capsys, *words):
    with pytest.raises(SystemExit) as ending:
        main(["doctor", *words])
    return ending.value.code, capsys.readouterr().out


def pretend_card(monkeypatch, capability):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "a card",
        "get_device_capability": capability,
        "mem_get_info": (80 << 30, 80 << 30),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


@pytest.mark.parametrize("flags", GPU_SETTINGS)
def test_a_gpus_settings_pass_on_a_gpu_and_fail_on_a_cpu(checkpoints, capsys, monkeypatch, flags):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        pretend_card(monkeypatch, (9, 0))
    for model, last in (([checkpoints[0]], "memory"), ([], "settings")):
        code, output = doctor(capsys, *model, *flags)
        assert code == 0, output
        assert re.search(f"^ok +{last}", output, re.M)
        code, output = doctor(capsys, *model, *flags, "--device", "cpu")
        assert code == 1
        assert re.search("^FAIL .* needs a GPU", output, re.M)


@pytest.mark.parametrize(
    ("size", "line"),
    [
        ("0.0625", "ok +host tier +0.0625 GiB hold 131,072 tokens"),  # Of 512 bytes.
        ("100000", "FAIL +host tier .* lower --kv-offloading-size"),
        ("1e-9", "FAIL +host tier .* hold no prefix"),
    ],
)
def test_the_host_tier_is_counted_in_tokens(tmp_path, capsys, size, line):
    arguments = str(save_tiny(tmp_path)), "--device", "cpu", "--kv-offloading-size", size
    assert re.search(f"^{line}", doctor(capsys, *arguments)[1], re.M)


@pytest.mark.parametrize(("rows", "verdict"), [(200, "ok"), (10**11, "FAIL")])
def test_an_ngram_table_counts_against_the_host_and_not_the_card(
    tmp_path, capsys, monkeypatch, rows, verdict
):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        pretend_card(monkeypatch, (9, 0))
    edit_config(save_tiny(tmp_path, "qwen4_exp_text"), ngram_vocab_size_base=rows)
    _, output = doctor(capsys, str(tmp_path))
    assert re.search(f"^{verdict} +host memory +the n-gram tables take", output, re.M)
    assert re.search("^ok +memory +a rank's weights take 0.0 of", output, re.M)


@pytest.mark.parametrize(
    ("capability", "flags", "finding"),
    [
        ((8, 0), ["--kv-cache-dtype", "fp8"], "settings .* capability 8.9 or more"),
        ((7, 0), [], "settings .* capability 7.0, and Quire needs 7.5"),
        ((9, 0), ["--ranks", "2"], "collectives 2 ranks need more GPUs than this machine's 1"),
    ],
)
def test_what_the_cards_lack_is_named(capsys, monkeypatch, capability, flags, finding):
    pretend_card(monkeypatch, capability)
    code, output = doctor(capsys, *flags)
    assert code == 1
    assert re.search(f"^FAIL +{finding}", output, re.M)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 1", "--ranks must be from 2"),
        ("--ranks 1000", "--ranks must be from 2"),
        ("--ranks 2 --timeout-s nan", "--timeout-s must be above 0"),
        ("--timeout-s 5", "give that too"),
        ("m --card-gib nan", "--card-gib must be above 0"),
        ("m --card-gib 81559", "at most 4096"),
        ("--card-gib 80", "give a MODEL"),
        ("m --card-gib 80 --device cpu", "no --device cpu"),
    ],
)
def test_bad_flags_are_refused(capsys, flags, message):
    assert message in doctor(capsys, *flags.split())[0]


def test_two_ranks_pass_over_gloo():
    result = quire("doctor", "--ranks", 2, "--device", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search("^ok +collectives 2 ranks got exact results over gloo", result.stdout, re.M)
    assert float(re.search(r"^ok +scores .* within (\S+) of one", result.stdout, re.M)[1]) < 1e-4
    assert "Warning" not in result.stderr


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a card for each rank")
def test_all_cards_pass_over_nccl():
    result = quire("doctor", "--ranks", torch.cuda.device_count())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "over NCCL, in and out of CUDA graphs" in result.stdout


@pytest.mark.gpu
def test_the_trial_records_its_graphs_on_one_card():
    assert try_collectives(Team(ranks=1, device="cuda"), timeout_s=120) > 0


def test_the_deadline_ends_the_command(capsys):
    code, output = doctor(capsys, "--ranks", "2", "--device", "cpu", "--timeout-s", "0.01")
    assert code == 1
    assert "FAIL  collectives not done in 0.01 s: rank 0 was starting; rank 1 was" in output


def test_a_stopped_rank_is_named_and_leaves_no_process(tmp_path):
    work = {
        "rank 0": partial(jobs.answer, 0),
        "rank 1": partial(jobs.stop_with_a_child, tmp_path / "pids"),
    }
    with pytest.raises(TrialFailed, match=r"^not done in 8 s: rank 1 was in all_reduce$"):
        run_together(work, timeout_s=8)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    eventually(lambda: not any(map(is_running, pids)))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (jobs.die, "rank 1 died with exit code -9 while joining the others"),
        (jobs.fail, "rank 1 failed while joining the others: RuntimeError: NCCL error: no room"),
    ],
)
def test_a_lost_rank_ends_the_trial_while_another_waits(job, message):
    with pytest.raises(TrialFailed, match=message):
        run_together({"rank 0": jobs.wait_for_ever, "rank 1": job}, timeout_s=200)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_that_moves_nothing_is_caught(monkeypatch, name):
    monkeypatch.setattr(collectives, "COLLECTIVES", {name: COLLECTIVES[name]})
    stages = []
    with pytest.raises(TrialFailed, match="values are wrong"):
        check_collectives(Group(rank=1, size=2), Team(2, "cpu"), stages.append)
    assert stages == [f"in {name} of 1 tokens"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sum_that_lacks_a_ranks_share_is_caught(tmp_path, monkeypatch, dtype):
    def launch(setup):
        is_several = setup.config.tensor_parallel_size > 1
        share = 0.5**0.5 if is_several else 1  # Of a sum's size, when one of two terms is missing.
        monkeypatch.setattr(Group, "all_reduce", lambda _, x: x.mul_(share))
        return Worker(setup.with_settings(tensor_parallel_size=1))

    monkeypatch.setattr("engine.llm.find_launcher", lambda _: launch)
    write_model(tmp_path, ranks=2)
    config = EngineConfig(
        model=tmp_path, skip_tokenizer_init=True, device="cpu", dtype=dtype,
        tensor_parallel_size=2, num_gpu_blocks_override=64,
    )  # fmt: skip
    with pytest.raises(TrialFailed, match="they differ by"):
        compare_scores(config, lambda stage: None)
