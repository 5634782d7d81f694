"""How layers are grouped in the pool, and what that leaves room for."""

import pytest

from engine.protocol.cache_layout import MOST_GROUPS, CacheLayout
from engine.protocol.spec import CacheSpec


def layout_of(windows, page_size=16):
    return CacheLayout.of([CacheSpec(window, 1, 8) for window in windows], page_size)


@pytest.mark.parametrize(
    ("windows", "depth", "groups"),
    [
        ([None] * 32, 32, 1),
        ([4096] * 32, 32, 1),
        ([4096, None] * 21, 21, 2),
        ((([1024] * 5 + [None]) * 11)[:62], 11, 6),
        (list(range(1, 11)), 1, 10),
    ],
    ids=["llama", "mistral", "gemma2-9b", "gemma3-27b", "all different"],
)
def test_every_layer_is_in_one_group_of_its_own_kind(windows, depth, groups):
    layout = layout_of(windows)
    assert (layout.depth, len(layout.groups)) == (depth, groups)
    assert len(layout.groups) <= max(MOST_GROUPS, len(set(windows)))
    placed = sorted((layer, cache.window) for cache, layers, _ in layout.groups for layer in layers)
    assert placed == list(enumerate(windows))
    assert (layout.groups[0].cache.window is None) == (None in windows)


@pytest.mark.parametrize(("layers", "kv_heads", "kib"), [(60, 16, 80), (30, 8, 24)])
def test_narrow_layers_lie_side_by_side_as_gemma4s_full_ones_do(layers, kv_heads, kib):
    caches = [CacheSpec(1024, kv_heads, 256)] * 5 + [CacheSpec(None, kv_heads // 4, 512)]
    layout = CacheLayout.of(caches * (layers // 6), page_size=1)
    assert [group.cache.window for group in layout.groups].count(None) == 1
    assert 2 * layout.depth * layout.layer_elements == kib << 10


def test_a_few_sliding_layers_keep_their_pages_if_a_group_of_their_own_would_cost_more():
    (group,) = layout_of([None] * 27 + [4096]).groups
    assert (group.cache.window, len(group.layers)) == (None, 28)


def test_the_longest_sequence_follows_from_the_pages_that_are_never_freed():
    assert layout_of([None]).longest_sequence(10, 1000) == 160
    assert layout_of([None]).longest_sequence(10, 100) == 100
    # A window of 33 tokens touches three pages at most, and one of 34 touches four.
    assert layout_of([33]).longest_sequence(3, 1000) == 1000
    assert layout_of([34]).longest_sequence(3, 1000) == 48
    assert layout_of([33, None]).longest_sequence(10, 1000) == (20 - 3) * 16
