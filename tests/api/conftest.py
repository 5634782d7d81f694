"""Three tiny models, each served once for all tests of the API."""

import json

import pytest
import tokenizers
import torch
import transformers

from tests.reciter import save_reciter
from tests.servers import EngineThread
from tests.tiny import BOS, CHAT_TEMPLATE, save_tiny, tiny_tokenizer


@pytest.fixture(scope="session")
def api_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("api"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def engine_thread(api_model):
    with EngineThread(api_model) as thread:
        yield thread


@pytest.fixture(scope="session")
def server(engine_thread, tmp_path_factory):
    with engine_thread.serve(batch_dir=tmp_path_factory.mktemp("batches")) as server:
        yield server


@pytest.fixture(scope="session")
def odd_server(tmp_path_factory):
    """The same weights, with a pool of 256 tokens, chunks of 16, a BOS, two EOS ids, top_k=1."""
    folder = save_tiny(tmp_path_factory.mktemp("odd"))
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, 0)]
    )
    tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    generation = {"eos_token_id": [2, 1], "do_sample": True, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    settings = {"num_gpu_blocks_override": 16, "max_num_batched_tokens": 16}
    with EngineThread(folder, **settings) as thread, thread.serve() as server:
        yield server


@pytest.fixture(scope="session")
def agent_thread(tmp_path_factory):
    with EngineThread(save_reciter(tmp_path_factory.mktemp("reciter"))) as thread:
        yield thread


@pytest.fixture(scope="session")
def agent_server(agent_thread, tmp_path_factory):
    """Its model thinks, calls a tool and answers: see `tests.reciter`."""
    with agent_thread.serve(api_key="secret", batch_dir=tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture(scope="session")
def hf_tokenizer(api_model):
    return transformers.AutoTokenizer.from_pretrained(api_model)


@pytest.fixture(scope="session")
def reference(api_model):
    """transformers' log-probabilities after each of some token ids: [tokens, vocabulary]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(api_model, dtype=torch.float32)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
