"""Runs a checkpoint straight on a back end. drivers/forward_driver.c lists the settings."""

import json
import random
from typing import NamedTuple

import numpy as np

from support import attempt, driver

IDS = random.Random(0).choices(range(256), k=100)
MARGIN = 1 / 64  # between two scores or logits, which rounding to 16 bits does not cross


def run_driver(model, ids=(), **settings):
    words = [f"{name}={value}" for name, value in settings.items()]
    return attempt(driver("forward_driver"), model, *words, stdin=np.int32(ids).tobytes())


def shown(model, ids=(), **settings):
    done = run_driver(model, ids, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def logits(model, ids=IDS, **settings):
    """[token, vocabulary]; with show="hidden", [token, hidden]."""
    values = np.frombuffer(shown(model, ids, **settings), np.float32).reshape(len(ids), -1)
    assert np.isfinite(values).all()
    return values


def info(model, show="info", **settings):
    return json.loads(shown(model, show=show, **settings))


def refusal(model, **settings):
    done = run_driver(model, show="info", **settings)
    assert done.returncode == 1, "the checkpoint was accepted"
    return done.stderr


def log_softmax(rows):
    shifted = rows.astype(np.float64) - rows.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def worst_error(got, expected):
    """The largest difference in log-probability, over the whole vocabulary."""
    return np.abs(log_softmax(got) - log_softmax(expected)).max()


def divergences(got, expected):
    """Each token's Kullback-Leibler divergence from the expected distribution."""
    truth = log_softmax(expected)
    return (np.exp(truth) * (truth - log_softmax(got))).sum(axis=-1)


def mean_divergence(got, expected):
    return divergences(got, expected).mean()


class Limit(NamedTuple):
    """On the divergence. Each is at most ten times the most that its tests have measured."""

    mean: float
    worst: float


def assert_within(limit, got, expected):
    each = divergences(got, expected)
    print(f"KL divergence: {each.mean():.2g} on average, and at most {each.max():.2g}")
    assert each.mean() < limit.mean and each.max() < limit.worst, (limit, each.argmax())


def clear_of_ties(model, ids, **settings):
    """The ids, with others in place of those for which rounding could choose other experts."""
    ids, dice = list(ids), random.Random(0)
    while ties := np.flatnonzero(logits(model, ids, show="margins", **settings) < MARGIN).tolist():
        for at in ties:
            ids[at] = dice.randrange(256)
    return ids
