"""The page pool and its hashes."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.scheduling.hashes import chain_hashes, root_hash
from engine.scheduling.pages import PagePool


def acquire(pool, found, fresh):
    """As an admission does it: all of the pages, or none."""
    if fresh + pool.count_idle(found) > pool.free:
        return None
    pool.hold(found)
    return found + pool.take(fresh)


def test_the_least_recently_released_page_goes_first_and_a_prefix_outlives_its_tail():
    pool = PagePool(4)
    old, new = acquire(pool, [], 2), acquire(pool, [], 2)
    for page in old + new:
        pool.publish(page, bytes([page]), None)
    pool.release(old)
    pool.release(new)
    assert acquire(pool, [], 3) == [old[1], old[0], new[1]]
    assert [pool.find(bytes([page])) for page in old + new] == [None, None, new[0], None]


def test_scores_need_enough_candidates_and_leave_with_their_page():
    pool = PagePool(1)
    (page,) = acquire(pool, [], 1)
    pool.publish(page, b"a", np.zeros((4, 3)))
    assert pool.scores(page, 1).shape == (4, 2)
    assert pool.scores(page, 3) is None
    pool.release([page])
    assert pool.scores(*acquire(pool, [], 1), 0) is None


def test_a_hash_covers_the_scope_and_everything_before_its_page():
    def last(tokens, *scope):
        return chain_hashes(root_hash(*scope), np.array(tokens, np.int32), 2)[-1]

    assert last([1, 2, 3, 4], "a") == last([1, 2, 3, 4, 5], "a")
    others = [last([0, 2, 3, 4], "a"), last([1, 2, 3, 4], "None"), last([1, 2, 3, 4], None)]
    assert len({last([1, 2, 3, 4], "a"), *others}) == 4


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("aarf"), st.binary(max_size=3), st.integers(0, 4))))
def test_no_page_is_lost_or_handed_out_while_held(actions):
    pool, held = PagePool(8), []
    for action, names, count in actions:
        digests = [bytes([name % 6]) for name in names]
        if action == "a":
            found = list({pool.find(digest) for digest in digests} - {None})
            if (pages := acquire(pool, found, count)) is not None:
                fresh = pages[len(found) :]
                assert len(set(pages)) == len(found) + count
                assert not any(page in other for other in held for page in fresh)
                for page, digest in zip(fresh, digests, strict=False):
                    pool.publish(page, digest, None)
                held.append(pages)
        elif action == "r" and held:
            pool.release(held.pop(count % len(held)))
        elif action == "f":
            pool.forget()
        assert pool.free == 8 - len(Counter(page for pages in held for page in pages))
