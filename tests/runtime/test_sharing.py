"""Which decodes count as sharing a prefix, as slots fill and change hands."""

import numpy as np

from engine.runtime.sharing import Sharing

PAGE, SLOTS, PREFIX = 16, 24, 128


def members(sharing, slots):
    found = sharing.find(np.array(slots), np.full(len(slots), PREFIX * PAGE + 5))
    return [([slots[index] for index in group], length) for group, length in found]


def test_a_sequence_joins_once_it_decodes_and_a_reused_slot_leaves():
    pages = np.arange(SLOTS * 200).reshape(SLOTS, 200)
    pages[:, :PREFIX] = pages[0, :PREFIX]
    sharing, early, everyone = Sharing(pages, PAGE), list(range(20)), list(range(SLOTS))
    sharing.note_admissions(everyone)
    assert members(sharing, early) == [(early, PREFIX * PAGE)]
    assert members(sharing, everyone) == [(everyone, PREFIX * PAGE)]

    pages[0] += 10000
    sharing.note_admissions([0])
    assert members(sharing, everyone[1:]) == [(everyone[1:], PREFIX * PAGE)]
    assert members(sharing, everyone) == [(everyone[1:], PREFIX * PAGE)]
