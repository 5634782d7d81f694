"""A model's further names, web pages of other origins, and the version."""

import json
from importlib.metadata import version

import httpx

from tests.servers import EngineThread, wait_until

PAGE = "https://chat.example"
ASKING = {
    "Origin": PAGE,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization, x-stainless-os",
}


def test_the_version_route_gives_the_installed_one(server):
    assert server.http.get("/version").json() == {"version": version("quire")}


def test_no_origin_is_allowed_unless_it_is_given(server):
    response = server.http.options("/v1/completions", headers=ASKING)
    assert "access-control-allow-origin" not in response.headers


def test_an_allowed_page_asks_without_a_key_and_can_read_replies_and_refusals(engine_thread):
    with engine_thread.serve(api_key="secret", origins=[PAGE]) as server:
        url = f"{server.url}/v1/completions"
        asked = httpx.options(url, headers=ASKING)
        stranger = httpx.options(url, headers=ASKING | {"Origin": "https://other.example"})
        refused = httpx.post(url, headers={"Origin": PAGE})
        body = {"prompt": "Hi", "stream": True}
        streamed = server.http.post(url, json=body, headers={"Origin": PAGE})
    for response, status in [(asked, 200), (refused, 401), (streamed, 200)]:
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == PAGE
    assert "x-stainless-os" in asked.headers["access-control-allow-headers"]
    assert "access-control-allow-origin" not in stranger.headers


def test_each_name_of_a_model_is_listed_and_answers_also_in_a_batch(api_model, tmp_path):
    with (
        EngineThread(api_model, served_model_name=["first", "second"]) as thread,
        thread.serve(batch_dir=tmp_path) as server,
    ):
        client = server.openai
        assert [model.id for model in client.models.list()] == ["first", "second"]
        assert server.ask(model="second", prompt="Hi")["model"] == "first"
        assert server.post(model="third", prompt="Hi").status_code == 404
        lines = [
            {
                "custom_id": str(name),
                "url": "/v1/completions",
                "body": {"prompt": "Hi", "model": name},
            }
            for name in ("first", "second", None)
        ]
        file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
        assert client.batches.retrieve(batch.id).request_counts.completed == 3
