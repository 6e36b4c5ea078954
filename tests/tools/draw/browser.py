"""Headless Chromium and Firefox, for the tests of the graph page. Neither can reach a network."""

import os
import shutil
from contextlib import contextmanager

import pytest

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
_PREFERENCES = {
    "network.proxy.type": 0,
    "network.dns.disabled": True,
    "general.smoothScroll": False,
}


def chromium(width=1280, height=800):
    webdriver, program, driver = _find("chromedriver", "chromium", "chromium-browser")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*_FLAGS, *["--no-sandbox"] * is_root):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return _sized(webdriver.Chrome(options, webdriver.ChromeService(driver)), width, height)


def firefox(width=1280, height=800):
    webdriver, program, driver = _find("geckodriver", "firefox-esr", "firefox")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("--headless")
    for name, value in _PREFERENCES.items():
        options.set_preference(name, value)
    return _sized(webdriver.Firefox(options, webdriver.FirefoxService(driver)), width, height)


def _find(driver, *programs):
    webdriver = pytest.importorskip("selenium.webdriver")
    program = next(filter(None, map(shutil.which, programs)), None)
    if not program or not shutil.which(driver):
        pytest.skip(f"needs {programs[0]} and {driver}")
    return webdriver, program, shutil.which(driver)


@contextmanager
def _sized(browser, width, height):
    """The size is that of the page, without the window's own bars."""
    try:
        browser.set_window_size(width, height)
        inner = browser.execute_script("return [innerWidth, innerHeight]")
        browser.set_window_size(2 * width - inner[0], 2 * height - inner[1])
        yield browser
    finally:
        browser.quit()
