"""Several keys on one server: what each may ask for, and what it can't see of the others."""

import pytest

from cluster.keys import load_keys
from cluster.settings import load_server
from engine.api.errors import ApiError
from engine.api.tenants import RateLimits, Tenant
from engine.errors import StartupError
from tests.cluster.running import metric
from tests.servers import Server

FILE = """\
chat: {key: sk-chat, highest_priority: -5}
evals:
  key: [sk-old, sk-new]
  highest_priority: 10
trial: {key: "#007", requests_per_minute: 2}
"""
ASK = {"prompt": [5], "max_tokens": 1}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "keys.yaml").write_text(FILE)
    return tmp_path / "keys.yaml"


@pytest.fixture
def holder(engine_thread, path, tmp_path):
    """Gives the clients of a key."""
    keys = load_keys("single", str(path))
    with engine_thread.serve(keys=keys, batch_dir=tmp_path / "batches") as server:
        yield lambda key: Server(server.url, api_key=key)


def test_each_key_opens_the_server_and_counts_for_its_tenant(holder):
    for key in ("single", "sk-chat", "sk-old", "sk-new"):
        holder(key).ask(prompt=[5, 6, 7], max_tokens=2, ignore_eos=True)
    assert holder("chat").post(**ASK).status_code == 401
    for name, requests in [("", 1), ("chat", 1), ("evals", 2)]:
        tenant = name or Tenant().name
        figures = [
            metric(holder("single"), "quire_requests_total", tenant=tenant, outcome="ok"),
            metric(holder("single"), "quire_tenant_prompt_tokens_total", tenant=tenant),
            metric(holder("single"), "quire_tenant_completion_tokens_total", tenant=tenant),
        ]
        assert [figure[None] for figure in figures] == [requests, 3 * requests, 2 * requests]


@pytest.mark.parametrize(
    ("key", "priority", "status"),
    [
        ("sk-chat", -5, 200),
        ("sk-chat", -6, 403),
        ("sk-new", 0, 403),
        ("sk-new", None, 200),
        ("single", -1000, 200),
    ],
)
def test_a_key_may_not_ask_above_its_priority(holder, key, priority, status):
    asked = {} if priority is None else {"priority": priority}
    assert holder(key).post(**ASK, **asked).status_code == status


@pytest.mark.parametrize(("highest", "priority"), [(None, 0), (-5, 0), (10, 10)])
def test_a_request_without_a_priority_gets_the_usual_one_or_its_keys(highest, priority):
    assert Tenant("a", highest).priority_for(None) == priority


def test_a_rate_limit_refuses_only_its_own_key(holder):
    trial = holder("#007")
    answers = [trial.post(**ASK) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert answers[-1].json()["error"]["code"] == "rate_limit_exceeded"
    assert 1 <= int(answers[-1].headers["retry-after"]) <= 30
    assert trial.http.get("/v1/models").is_success
    assert holder("sk-chat").post(**ASK).is_success


def test_a_rate_limit_refills_evenly(monkeypatch):
    def allowed(at):
        monkeypatch.setattr("time.monotonic", lambda: at)
        for count in range(100):
            try:
                limits.spend(Tenant("a", requests_per_minute=6))
            except ApiError:
                return count

    limits = RateLimits()
    assert [allowed(at) for at in (1000, 1009, 1010, 1040, 9000)] == [6, 0, 1, 3, 6]


def test_a_tenant_finds_only_its_own_prefixes(holder):
    def cached(key):
        usage = holder(key).ask(prompt=list(range(100, 164)), max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("sk-old", "sk-chat", "single", "sk-new")] == [0, 0, 0, 48]


def test_a_tenant_sees_only_its_own_files(holder):
    file = holder("sk-old").openai.files.create(file=("in.jsonl", b"{}"), purpose="batch")
    seen = [holder(key).http.get(f"/v1/files/{file.id}") for key in ("sk-new", "sk-chat", "single")]
    assert [answer.status_code for answer in seen] == [200, 404, 404]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_keys(path, encoding):
    clean = load_keys(None, str(path))
    path.write_text(FILE, encoding, newline="\r\n")
    assert load_keys(None, str(path)) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "each tenant's name"),
        ("a:\n  key: #hunter2", "key of a is empty"),
        ("a: {key: hunter2}\nb: {key: hunter2}", "b has the same key as a"),
        ("a: {key: hunter2}\na: {key: hunter22}", "twice"),
        ("a: hunter2", "entry 1"),
        ("- hunter2", "each tenant's name"),
        ("a: {key: hunter2, requests_per_minute: 0}", "requests_per_minute"),
        ("a: {key: hunter2, rate: 3}", "other than key, highest_priority, requests_per_minute"),
        ("a: {key:hunter2}", "other than key"),
        ("a: {key: hunter2", "line"),
    ],
)
def test_a_wrong_file_is_refused_without_showing_a_key(path, text, cause):
    path.write_text(text)
    with pytest.raises(StartupError, match=cause) as refusal:
        load_server({"api_keys_file": str(path)})
    assert "hunter2" not in str(refusal.value)
