"""Headless Chromium, kept off the network, and the console in it."""

import os
import shutil
from contextlib import suppress
from operator import contains, eq

from selenium import webdriver

from support import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in _FLAGS + (("--no-sandbox",) if os.geteuid() == 0 else ()):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


def resize(browser, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


class Console:
    """The console in one tab. It reads in the page, so that a refresh cannot come in between."""

    def __init__(self, browser, url):
        self.browser, self.url, self.run = browser, url, browser.execute_script

    def open(self, view=""):
        self.browser.get("about:blank")
        self.browser.get(f"{self.url}/#{view}")

    def reload(self):
        self.browser.refresh()

    def texts(self, selector):
        """Of those that are shown."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => node.checkVisibility()).map((node) => node.innerText)"""
        return [" ".join(text.split()) for text in self.run(script, selector)]

    def text(self, selector):
        return " ".join(self.texts(selector))

    def expect(self, selector, wanted):
        """Waits for a list of whole texts, or for a part of the text."""
        read, test = (self.texts, eq) if isinstance(wanted, list) else (self.text, contains)
        with suppress(AssertionError):
            wait_for(lambda: test(read(selector), wanted))
            return
        raise AssertionError(f"{selector} has {read(selector)!r:.1000}, not {wanted!r:.1000}")

    def click(self, selector, text=""):
        script = """return [...document.querySelectorAll(arguments[0])]
            .find((node) => node.checkVisibility() && node.innerText.startsWith(arguments[1]))"""
        wait_for(lambda: self.run(script, selector, text)).click()

    def type(self, selector, keys):
        field = self.browser.find_element("css selector", selector)
        wait_for(field.is_displayed)
        field.clear()
        field.send_keys(keys)

    def is_in_view(self, selector):
        script = """const node = document.querySelector(arguments[0]);
            const { left, top, width, height } = node.getBoundingClientRect();
            return node.contains(document.elementFromPoint(left + width / 2, top + height / 2))"""
        return self.run(script, selector)

    def clipped(self, selector):
        """The texts that do not fit their boxes."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.innerText)"""
        return self.run(script, selector)
