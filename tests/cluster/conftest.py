"""What the tests on real Ray share."""

import secrets

import pytest

from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def ray_token():
    return secrets.token_hex()


@pytest.fixture(scope="module", autouse=True)
def _private_ray(ray_token):
    """No test joins a Ray that it didn't start, or writes a token into the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", ray_token)
        patch.setenv("OMP_NUM_THREADS", "1")
        for name in ("RAY_ADDRESS", "QUIRE_API_KEY", "VLLM_API_KEY", "PYTHONDONTWRITEBYTECODE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Two tiny models of one shape."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return [
        str(save_tiny(folder / str(seed), seed=seed, max_position_embeddings=8192))
        for seed in (0, 1)
    ]
