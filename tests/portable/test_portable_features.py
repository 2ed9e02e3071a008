"""The devices that INGLE_DEVICES names refuse what they do not list."""

import os

import pytest

from features import assert_refuses_by_name


@pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(","))
def test_what_is_not_listed_is_refused_by_name(device):
    assert_refuses_by_name(device)
