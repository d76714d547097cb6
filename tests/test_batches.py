import collections

import numpy as np
import pytest

from lm_core.data.batches import Layout, training_windows
from lm_core.data.order import shuffle
from lm_core.data.store import Corpus, Source, Split


def counting_source(size, weight=1.0):
    """A stream whose ids are their own places."""
    return Source({"train": Split(np.arange(size), size, size, 1)}, weight)


def targets(size, seq_len, seed, rows):
    corpus = Corpus({"only": counting_source(size)}, None, "")
    return training_windows(corpus, Layout(seq_len, 0, -5, -5), seed, np.asarray(rows)).tokens[:, 1:]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4099])
def test_shuffle_is_a_permutation(size):
    for key in range(5):
        assert sorted(shuffle(np.arange(size), size, np.full(size, key * 7919, np.uint64))) == list(range(size))


def test_each_epoch_predicts_every_token_once_in_an_order_of_its_own():
    epochs = targets(4000, 4, seed=0, rows=range(3000)).reshape(3, 1000, 4)
    for epoch in epochs:
        assert sorted(epoch.ravel()) == list(range(4000))
        assert abs(np.corrcoef(epoch[:-1, 0], epoch[1:, 0])[0, 1]) < 0.1
    assert abs(np.corrcoef(epochs[0, :, 0], epochs[1, :, 0])[0, 1]) < 0.1
    assert not np.array_equal(epochs[0], targets(4000, 4, seed=1, rows=range(1000)))


def test_rows_do_not_depend_on_which_others_are_read():
    np.testing.assert_array_equal(targets(999, 4, 0, [700, 3]), targets(999, 4, 0, range(701))[[700, 3]])


def test_epochs_stay_whole_far_past_two_to_the_31_tokens():
    first = 250 * 2**32
    assert sorted(targets(1000, 4, 0, range(first, first + 250)).ravel()) == list(range(1000))


def test_a_mixture_follows_its_weights_and_each_source_has_whole_epochs():
    corpus = Corpus({"a": counting_source(50, 5), "b": counting_source(30, 3), "c": counting_source(20, 2)}, None, "")
    windows = training_windows(corpus, Layout(1, 0, -5, -5), 0, np.arange(100))
    assert collections.Counter(windows.domains.tolist()) == {0: 50, 1: 30, 2: 20}
    assert sorted(windows.tokens[windows.domains == 1, 1]) == list(range(30))
