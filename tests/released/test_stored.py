"""What a release stored opens whole: its own server and `run-batch` wrote these files.

Both were killed in the middle of `requests.jsonl`, with SmolLM2 as the model.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.cluster.running import quire
from tests.conftest import SMALL_MODEL
from tests.servers import EngineThread, wait_until

RELEASE = Path(__file__).parent / "7f16b24"
REQUESTS = (RELEASE / "requests.jsonl").read_bytes()


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASE, tmp_path / "stored")


def assert_continues(old, new):
    """`new` has every row of `old` byte for byte, and one answer for each request."""
    old_rows, new_rows = old.splitlines(), new.splitlines()
    assert 0 < len(old_rows) < len(new_rows)
    assert set(old_rows) < set(new_rows)
    results = [json.loads(row) for row in new_rows]
    wanted = [json.loads(row)["custom_id"] for row in REQUESTS.splitlines()]
    assert [result["custom_id"] for result in results] == wanted
    assert {result["response"]["status_code"] for result in results} == {200}


def test_run_batch_resumes_a_released_output(stored):
    output = stored / "results.jsonl"
    before = output.read_bytes()
    flags = ["--model", SMALL_MODEL, "--device", "cpu", "--num-gpu-blocks-override", 64]
    result = quire("run-batch", "-i", stored / "requests.jsonl", "-o", output, *flags)
    assert result.returncode == 0, result.stderr
    assert_continues(before, output.read_bytes())


def test_a_released_batch_folder_opens_and_its_unfinished_batch_goes_on(stored):
    folder = stored / "batch-folder"
    files = [json.loads(path.read_text()) for path in sorted(folder.glob("files/*.json"))]
    contents = [(folder / "files" / f"{file['id']}.content").read_bytes() for file in files]
    done, cut = [json.loads(path.read_text()) for path in sorted(folder.glob("batches/*.json"))]
    before = (folder / "batches" / f"{cut['id']}.results").read_bytes()
    assert (done["status"], cut["status"], len(files)) == ("completed", "in_progress", 4)

    with (
        EngineThread(SMALL_MODEL, served_model_name=None, num_gpu_blocks_override=64) as thread,
        thread.serve(batch_dir=folder) as server,
    ):
        client = server.openai
        assert done.items() <= client.batches.retrieve(done["id"]).to_dict().items()
        for file, content in zip(files, contents, strict=True):
            assert file.items() <= client.files.retrieve(file["id"]).to_dict().items()
            assert client.files.content(file["id"]).read() == content
        output = wait_until(lambda: client.batches.retrieve(cut["id"]).output_file_id, 240)
        assert_continues(before, client.files.content(output).read())
