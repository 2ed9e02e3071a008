"""Runs a model as slices, and sets that against the whole."""

import numpy as np

from forward import IDS, assert_within, clear_of_ties, logits, shown

# A prompt in chunks that outruns the sliding windows, and then decoding, beside other sequences.
WAY = {"chunk": 11, "prompt": 22, "mates": 2, "shuffle": 1, "threads": 1}
TOKENS = IDS[:26]


def ops_of(model):
    """Each one's kind and layer."""
    return [line.split() for line in shown(model, show="ops").decode().splitlines()]


def every_cut(model):
    return list(range(1, len(ops_of(model))))


def layer_cuts(model):
    """No GPU fuses ops of two layers."""
    ops = ops_of(model)
    return [at for at in range(1, len(ops)) if ops[at][1] != ops[at - 1][1]]


def in_groups(cuts, size):
    """As settings, each of which makes up to `size` cuts that lie far apart."""
    count = -(-len(cuts) // size)
    return [",".join(map(str, cuts[first::count])) for first in range(count)]


def assert_same_bits(model, device, cuts, ids=TOKENS, **settings):
    assert cuts
    settings = WAY | settings
    whole = logits(model, ids, device=device, **settings).view(np.uint32)
    for cut in cuts:
        got = logits(model, ids, device=device, cut=cut, **settings).view(np.uint32)
        assert np.array_equal(got, whole), cut


def assert_near_reference(model, device, cuts, limit, ids=TOKENS, **settings):
    assert cuts
    ids = clear_of_ties(model, ids)
    expected = logits(model, ids)
    for cut in cuts:
        assert_within(limit, logits(model, ids, device=device, cut=cut, **WAY | settings), expected)
