"""The console, in a real browser."""

import pytest
from msgspec import Raw

from support import wait_for
from support.browser import CHROMIUM, DRIVER, open_browser, resize
from support.nodes import link
from support.services import serving

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")

MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture
def browser():
    with open_browser() as browser:
        yield browser


def text(browser, id):
    return " ".join(
        browser.execute_script(f"return document.getElementById('{id}').innerText").split()
    )


def enter(browser, field, words):
    browser.find_element("name", field).send_keys(words + "\n")


def test_console_shows_the_node_follows_events_and_says_when_it_is_down(start, browser):
    node, peer = start("hub", listen=True), start("edge")
    link(peer, node)
    node.fill("orders", 1200)
    node.bus.subscribe("orders", consumer="billing")
    node.wait_until_replaced("reader", node.kill_actor("reader"))
    node.bus.sync()
    with serving(node) as web:
        browser.get(web.url)
        for id, shown in {
            "verdict": "healthy",
            "actors": "reader running 1",
            "peers": "edge connected 0 0",
            "channels": "orders 1,200",
            "consumers": "billing orders 1,200",
            "audit": "the reader was killed by signal 9",
            "tail": "hub 1199",
        }.items():
            wait_for(lambda id=id, shown=shown: shown in text(browser, id))

        node.bus.publish("chat", Raw(f'["{MARKUP}",1.10]'), subject=MARKUP)
        wait_for(lambda: f'{MARKUP} hub ["{MARKUP}",1.10]' in text(browser, "tail"))
        assert browser.find_elements("tag name", "img") == []
        wait_for(lambda: node.fill("load", 100) and text(browser, "peak") != "1")
        enter(browser, "subject", MARKUP)
        wait_for(lambda: "load" not in text(browser, "tail") and "chat" in text(browser, "tail"))

        resize(browser, 360, 800)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert loaded and all(resource["name"].startswith(web.url) for resource in loaded)
        assert browser.get_log("browser") == []

        node.kill()
        wait_for(lambda: "The node is down" in text(browser, "problems"))
        node.start()
        wait_for(lambda: text(browser, "verdict") == "healthy")
        browser.get("about:blank")


def test_console_asks_for_the_token(shared, browser, tmp_path):
    (tmp_path / "token").write_text("sesame")
    with serving(shared, "--token-file", tmp_path / "token") as web:
        browser.get(web.url)
        wait_for(lambda: text(browser, "verdict") == "locked")
        enter(browser, "token", "sesame")
        wait_for(lambda: text(browser, "verdict") == "healthy")
        browser.get("about:blank")
