"""`tidelog http --allow-origin`, and pages of other sites in a real browser."""

import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import only_error, tidelog, wait_for
from support.browser import CHROMIUM, DRIVER, open_browser
from support.services import STREAM, serving
from tidelog.client import InvalidConfigError
from tidelog.tools.http.limits import Limits
from tidelog.tools.http.origins import parse_origin

SHOP = "https://shop.example"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,ce-trace",
}
FOLLOW = """
window.seen = [], window.opens = 0, window.refusals = 0;
window.source = new EventSource(arguments[0]);
source.onopen = () => opens++;
source.onerror = (error) => refusals += "data" in error;
source.onmessage = (message) => seen.push(JSON.parse(message.data).data);
"""
FETCH = """
return fetch(arguments[0], arguments[1])
    .then(async (reply) => [reply.status, JSON.parse(await reply.text() || "null")])
    .catch((error) => error.name);
"""
CLOSED = 2


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text("sesame")
    return tmp_path / "token"


def answer(web, method, headers):
    """The status, and the headers that give a page leave."""
    with web.open(method, "/channels/c", None, headers) as reply:
        found = {name.lower(): value for name, value in reply.headers.items()}
    assert found["vary"] == "Origin"
    prefix = "access-control-allow-"
    return reply.status, {n.removeprefix(prefix): found[n] for n in found if n.startswith(prefix)}


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("HTTPS://Shop.Example:443/", SHOP),
        ("http://localhost:3000", "http://localhost:3000"),
        ("http://[::1]:443", "http://[::1]:443"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("tauri://localhost", "tauri://localhost"),
    ],
)
def test_origin_is_taken_as_a_browser_writes_it(given, sent):
    assert parse_origin(given) == sent


@pytest.mark.parametrize(
    "text",
    ["", "*", "null", "shop.example", "https://*.example", f"{SHOP}/cart", f"{SHOP}:99999"],
)
def test_what_is_not_one_origin_is_refused(text):
    with pytest.raises(InvalidConfigError, match=r"as in https://shop\.example"):
        parse_origin(text)


def test_command_refuses_a_bad_origin(shared):
    refused = tidelog("http", "--allow-origin", "*", "--dir", shared.dir, status=1)
    assert "allow-origin: '*' is not an origin" in only_error(refused)


def test_only_the_very_origins_that_were_named_are_answered(shared):
    with serving(shared, "--allow-origin", f"{SHOP}/", "--allow-origin", "http://b:81") as web:
        for origin in (SHOP, "http://b:81"):
            asking = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
            assert answer(web, "GET", asking) == (200, {"origin": origin})
            assert answer(web, "GET", asking | {"Host": "shop.example"})[0] == 403
        for origin in ("http://shop.example", f"{SHOP}:8443", f"{SHOP}.org", "http://b", "null"):
            for method, headers in (("GET", {}), ("POST", {}), ("OPTIONS", PREFLIGHT)):
                assert answer(web, method, headers | {"Origin": origin}) == (403, {})
        assert "--allow-origin" in web.get("/channels", {"Origin": "http://b"})[1]["message"]


def test_preflight_needs_no_token_and_all_else_still_does(shared, token_file):
    with serving(shared, "--allow-origin", SHOP, "--token-file", token_file) as web:
        status, leave = answer(web, "OPTIONS", PREFLIGHT | {"Origin": SHOP})
        assert (status, leave["origin"], leave["headers"]) == (204, SHOP, "authorization,ce-trace")
        assert answer(web, "GET", PREFLIGHT | {"Origin": SHOP}) == (401, {"origin": SHOP})
        other = {"Origin": "https://other.example"}
        assert answer(web, "OPTIONS", PREFLIGHT | other) == (403, {})
        assert answer(web, "GET", other | {"Authorization": "Bearer sesame"}) == (200, {})


# In Chromium


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver")
    with open_browser() as browser:
        yield browser


@pytest.fixture
def site(browser, tmp_path):
    """Serves an empty page on a new origin, and returns that."""
    (folder := tmp_path / "site").mkdir()
    with ExitStack() as stack:

        def site():
            handler = partial(SimpleHTTPRequestHandler, directory=folder)
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield site
        browser.get("about:blank")


def expect(browser, expression, value):
    wait_for(lambda: browser.execute_script(f"return {expression}") == value, timeout=60)


@pytest.mark.soak
def test_page_follows_a_channel_and_resumes_after_the_node_was_down(browser, site, start, port):
    node, shop = start(), site()
    flags = "--allow-origin", shop, "--listen", f"127.0.0.1:{port()}"
    browser.get(shop)
    node.bus.publish("orders", "before")
    with serving(node, *flags) as web:
        browser.execute_script(FOLLOW, f"{web.url}/channels/orders?last=0")
        expect(browser, "opens", 1)
        node.bus.publish("orders", 1)
        expect(browser, "seen", [1])
        node.restart().bus.publish("orders", 2)
        expect(browser, "seen", [1, 2])
    node.bus.publish("orders", 3)
    node.kill()
    with serving(node, *flags):
        expect(browser, "opens", 2)  # It has reconnected while the node is down.
        node.start().bus.publish("orders", 4)
        expect(browser, "seen", [1, 2, 3, 4])


@pytest.mark.soak
def test_stream_that_finds_the_service_full_comes_back_and_misses_nothing(
    browser, site, shared, channel
):
    shop, path = site(), f"/channels/{channel}?last=0"
    browser.get(shop)
    with serving(shared, "--allow-origin", shop, descriptors=128) as web, ExitStack() as crowd:
        for _ in range(Limits.for_descriptors(128).followers):
            crowd.enter_context(web.open("GET", path, None, STREAM))
        browser.execute_script(FOLLOW, web.url + path)
        wait_for(lambda: browser.execute_script("return refusals") >= 2)
        shared.bus.publish(channel, "meanwhile")
        crowd.close()
        expect(browser, "seen", ["meanwhile"])


@pytest.mark.soak
def test_stream_with_an_end_is_closed_there(browser, site, shared, channel):
    shared.fill(channel, 2)
    browser.get(shop := site())
    with serving(shared, "--allow-origin", shop) as web:
        browser.execute_script(FOLLOW, f"{web.url}/channels/{channel}?until=0s")
        expect(browser, "[source.readyState, seen]", [CLOSED, [0, 1]])


def test_page_with_the_token_publishes_reads_and_commits(
    browser, site, shared, channel, token_file
):
    browser.get(shop := site())
    with serving(shared, "--allow-origin", shop, "--token-file", token_file) as web:

        def fetch(path, **options):
            headers = {"Authorization": "Bearer sesame", "Content-Type": "application/json"}
            return browser.execute_script(FETCH, web.url + path, {"headers": headers} | options)

        assert fetch(f"/channels/{channel}", headers={})[0] == 401
        assert fetch(f"/channels/{channel}", method="POST", body="12")[0] == 201
        _, page = fetch(f"/channels/{channel}?consumer=page")
        assert [event["data"] for event in page["events"]] == [12]
        body = f'{{"cursor": "{page["cursor"]}"}}'
        assert fetch("/consumers/page", method="POST", body=body) == [204, None]
        assert fetch(f"/channels/{channel}?consumer=page")[1]["events"] == []


@pytest.mark.parametrize("has_token", [False, True], ids=["open", "token"])
def test_page_on_another_origin_gets_nothing_and_stores_nothing(
    browser, site, shared, channel, token_file, has_token
):
    shared.bus.publish(channel, "private")
    browser.get(site())
    flags = ("--token-file", token_file) if has_token else ()
    with serving(shared, "--allow-origin", site(), *flags) as web:
        url, post = f"{web.url}/channels/{channel}", {"method": "POST", "body": "1"}
        browser.execute_script(FOLLOW, url)
        expect(browser, "[source.readyState, opens, seen]", [CLOSED, 0, []])
        bearing = {"headers": {"Authorization": "Bearer sesame"}}
        for options in ({}, post, bearing, post | bearing):
            assert browser.execute_script(FETCH, url, options) == "TypeError"
        browser.execute_script(FETCH, url, post | {"mode": "no-cors"})
    assert shared.data(channel) == ["private"]
