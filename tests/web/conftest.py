"""For other flags than `browser` has, use `with chromium.launch(playwright, *flags)`."""

import pytest
from playwright.sync_api import expect, sync_playwright

import chromium
from mock_hub import MockHub
from static_site import Engine, host

expect.set_options(timeout=chromium.PATIENCE_MS)


@pytest.fixture(scope="session")
def playwright():
    with sync_playwright() as driver:
        yield driver


@pytest.fixture(scope="session")
def browser(playwright):
    with chromium.launch(playwright, *chromium.LEAN) as running:
        yield running


@pytest.fixture
def profile(browser):
    with chromium.profile(browser) as context:
        yield context


@pytest.fixture
def page(profile):
    return profile.new_page()


@pytest.fixture(scope="session")
def address():
    with host() as served:
        yield served


@pytest.fixture
def engine(page, address):
    return Engine(page, address)


@pytest.fixture
def hub():
    running = MockHub()
    yield running
    running.close()
