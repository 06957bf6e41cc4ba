"""The console, in a real browser, on a hub with 300 peers and 1,000 channels."""

from datetime import UTC, datetime
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest
from msgspec import Raw
from selenium.webdriver import ActionChains, Keys

from support import wait_for
from support.browser import CHROMIUM, DRIVER, Console, open_browser, resize
from support.large_hub import GONE, LONG_NAME, NEVER_SEEN, TROUBLED, large_hub
from support.nodes import link
from support.services import serving

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")

MARKUP = "<img src=x onerror=document.title=1>"
DESKTOP, PHONE = (1280, 800), (360, 740)
SUMMARY = "3 of 300 silent, 1 with a problem"
DATA = "#events td.data"

on_both = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Kolkata"})
        yield browser


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Each test publishes to another of its channels, so that there stay 1,000."""
    with large_hub(tmp_path_factory.mktemp("fleet")) as hub:
        yield hub


@pytest.fixture(scope="module")
def web(hub):
    with serving(hub) as web:
        yield web


@pytest.fixture
def screen():
    return DESKTOP


@pytest.fixture
def console(browser, web, screen):
    resize(browser, *screen)
    browser.get_log("browser")
    yield Console(browser, web.url)
    browser.get("about:blank")
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def events_of(channel, **fields):
    return "events?" + urlencode({"channel": channel, **fields})


def countdown(newest, oldest):
    return [str(number) for number in range(newest, oldest - 1, -1)]


# The fleet


@pytest.mark.sampled
@on_both
def test_trouble_comes_first_and_the_summary_stays_in_view(console):
    console.open()
    console.expect("#summary", [SUMMARY])
    console.expect("#trouble b", [TROUBLED, NEVER_SEEN, *GONE])
    assert "it says: events that a policy spares leave no room" in console.text("#trouble li")
    assert console.is_in_view("#trouble li")
    assert console.browser.title == f"hub · {SUMMARY} · tidelog"

    console.click("#tabs a", "Peers")
    console.expect("#peers tr:nth-child(-n+5) .name a", [TROUBLED, NEVER_SEEN, *GONE, "site-001"])
    links = [text.split()[0] for text in console.texts("#peers td.link")[:5]]
    assert links == ["connected", "never", "silent", "silent", "connected"]
    console.click("#peers a", "Show more")
    console.expect("#peers td.name", "site-299")
    assert len(console.texts("#peers td.name")) == 300
    assert console.run("return scrollY") > 1000 and console.is_in_view("#summary")


def test_peer_is_found_by_name_or_problem_and_opened(console):
    console.open("peers")
    console.expect("#peers th", "We lack It lacks")
    console.type("#peer-search", "no ROOM")
    console.expect("#peers td.name", [TROUBLED])
    console.click("#summary a", "3 of 300")
    console.expect("#peers td.name", [NEVER_SEEN, *GONE])
    console.type("#peer-search", "24")
    console.expect("#peers td.name", ["site-240"])
    console.click("#peers td.link")
    console.expect("#peer", "the connection ended Link silent for")

    console.reload()
    console.expect("#peer-title", ["site-240"])
    ActionChains(console.browser).send_keys(Keys.ESCAPE).perform()
    console.expect("#peer-title", [])
    console.expect("#peers td.name", ["site-240"])
    assert console.browser.current_url.endswith("#peers?only=silent&search=24")


@pytest.mark.sampled
@on_both
def test_long_channel_names_are_whole_and_no_page_scrolls_sideways(console, hub):
    hub.bus.subscribe(LONG_NAME.format(7), consumer="c" * 100).close()
    console.open("channels?search=bearing+sensor-01")
    console.expect("#channels td.name", [LONG_NAME.format(number) for number in range(10, 20)])
    for view, shown in {
        "channels?search=plant": "#channels td",
        events_of(LONG_NAME.format(7)): "#channel dd",
        "overview": "#trouble li",
        "peers": "#peers td",
        "consumers": "#consumers td",
    }.items():
        console.open(view)
        wait_for(lambda shown=shown: console.texts(shown))
        assert console.clipped("html, #tabs, .card, td:not(.data)") == []


def test_click_on_a_channel_shows_its_policy_and_its_events(console):
    console.open("channels")
    console.expect("#channel-totals", "1,000 channels")
    console.type("#channel-search", NEVER_SEEN)
    kinds = ("alarms", "commands", "readings")
    console.expect("#channels td.name", [f"{kind}.{NEVER_SEEN}" for kind in kinds])
    console.click("#channels a", "commands")
    console.expect("#channel", f"Policy until peer * Waiting 1 for peer {NEVER_SEEN}")
    console.expect(DATA, ['"first"'])
    console.browser.back()
    console.click("#channels a", "alarms")
    console.expect("#channel", "Policy age 90d size 50 MB")


# Events


@on_both
def test_long_event_is_read_in_full_as_it_was_written(console, hub):
    story = "word " * 20_000 + "end"
    data = Raw(f'{{"price":1.10,"serial":{2**70},"story":"{story}"}}')
    receipt = hub.bus.publish("readings.site-001", data, type="report")
    console.open(events_of("readings.site-001"))
    console.click(DATA, '{"price":1.10')
    whole = [f'{{ "price": 1.10, "serial": {2**70}, "story": "{story}" }}']
    console.expect("#event pre", whole)
    assert receipt.id in console.text("#event dl")
    assert console.clipped("#event, #event pre") == []
    console.reload()
    console.expect("#event pre", whole)


@pytest.mark.parametrize(
    ("data", "shown"),
    [(b"\xff\0", "2 B of bytes, in Base64 /wA="), (None, "JSON null"), ("a\nb", "text a b")],
)
def test_data_of_each_kind_is_opened(console, hub, data, shown):
    cursor = hub.bus.publish("readings.site-002", data, subject=',"data":').cursor
    console.open(f"events?event={cursor}")
    console.expect("#event h3, #event pre", f"Data {shown}")


def test_markup_stays_text(console, hub):
    subject = f"{MARKUP}&#?`%"
    hub.bus.publish("readings.site-003", Raw(f'["{MARKUP}",1.10]'), subject=subject)
    console.open("events")
    console.type("[name=subject]", subject + "\n")
    console.expect("#events td.subject", [subject])
    console.reload()
    console.expect(DATA, [f'["{MARKUP}",1.10]'])
    console.click("#events a.opens")
    console.expect("#event", subject)
    assert console.browser.find_elements("tag name", "img") == []


def test_paging_reaches_every_match_both_ways(console, hub):
    hub.fill("readings.site-004", 120, size=7, type="paged")
    console.open(events_of("readings.*", type="paged"))
    console.expect(DATA, countdown(119, 70))
    for step, rows in [
        ("Older", countdown(69, 20)),
        ("Older", countdown(19, 0)),
        ("Newer", countdown(69, 20)),
        ("Oldest", countdown(49, 0)),
        ("Newer", countdown(99, 50)),
    ]:
        console.click("#paging a[href]", step)
        console.expect(DATA, rows)
    console.reload()
    console.expect(DATA, countdown(99, 50))
    console.click("#paging a[href]", "Newest")
    console.expect(DATA, countdown(119, 70))


def test_times_have_a_date_and_are_in_the_browsers_zone_also_in_a_jump(console, hub):
    hub.bus.publish("readings.site-005", "old", time="2020-02-28T20:00:00Z")
    console.open(events_of("readings.site-005"))
    console.expect("#events td.time", "2020-02-29 01:30:00")
    assert "Asia/" in console.text("#zone")

    between = datetime.now(UTC)
    wait_for(lambda: (datetime.now(UTC) - between).total_seconds() > 0.002)
    hub.bus.publish("readings.site-005", "new")
    local = between.astimezone(ZoneInfo("Asia/Kolkata"))
    console.type("[name=time]", f"{local:%Y-%m-%d %H:%M:%S.%f}\n")
    console.expect("#events-state", f"Arrived by {local:%Y-%m-%d %H:%M:%S}")
    console.expect(DATA, ['"old"', '"first"'])
    console.click("#paging a[href]", "Newer")
    console.expect(DATA, ['"new"'])


@pytest.mark.parametrize(("field", "text"), [("channel", "no spaces"), ("time", "noon")])
def test_refused_filter_says_why_and_leaves_no_rows(console, field, text):
    console.open(events_of("alarms.site-001"))
    console.expect(DATA, ['"first"'])
    console.type(f"[name={field}]", f"{text}\n")
    console.expect("#events-note", repr(text))
    assert console.texts(DATA) == []
    console.browser.back()
    console.expect(DATA, ['"first"'])
    assert console.texts("#events-note") == []


def test_burst_leaves_a_marked_gap_that_leads_to_what_it_stands_for(console, hub):
    console.open(events_of("readings.site-006"))
    console.expect(DATA, ['"first"'])
    hub.fill("readings.site-006", 500)
    gap = "More arrived here than the live list shows. Show them"
    console.expect(f"{DATA}, #events .gap", [*countdown(499, 450), gap, '"first"'])
    assert console.text("#events-state") == "Live with gaps, marked below"
    console.click("#events .gap a")
    console.expect(DATA, countdown(449, 400))


def select(console, selector):
    """With the mouse, from its start to its end."""
    node = console.browser.find_element("css selector", selector)
    half = node.size["width"] // 2 - 2
    drag = ActionChains(console.browser).move_to_element_with_offset(node, -half, 0)
    drag.click_and_hold().move_to_element_with_offset(node, half, 0).release().perform()


def test_selected_event_holds_the_list_and_nothing_is_missed_meanwhile(console, hub):
    console.open(events_of("readings.site-007"))
    console.expect(DATA, ['"first"'])
    console.expect("#channel", "Events 1")  # It comes later, and would move the row in mid-drag.
    select(console, DATA)
    console.expect("#events-state", ["Held while text is selected"])
    hub.fill("readings.site-007", 3)
    assert console.run("return String(getSelection())").strip() == '"first"'
    console.click("h1")
    console.expect(DATA, ["2", "1", "0", '"first"'])


def test_selection_outlives_a_change_to_its_row(console, hub):
    lacks = "#peers [data-heading='It lacks']"
    console.open("peers?search=site-008")
    console.expect(lacks, ["1"])
    select(console, "#peers td.link")
    hub.bus.publish("commands.site-008", "reboot")
    console.expect(lacks, ["2"])
    assert console.run("return String(getSelection())").strip() == "connected"
    assert console.texts("#peer") == []


# The node and the token


def test_console_shows_the_node_and_says_when_it_is_down(start, console):
    node, peer = start("hub", listen=True), start("edge")
    link(peer, node)
    node.fill("orders", 1200)
    node.bus.subscribe("orders", consumer="billing")
    node.wait_until_replaced("reader", node.kill_actor("reader"))
    node.bus.sync()
    with serving(node) as web:
        console.url = web.url
        console.open()
        for page, selector, shown in [
            ("Peers", "#peers", "edge connected 0 0"),
            ("Channels", "#channels", "orders 1,200"),
            ("Consumers", "#consumers", "billing orders 1,200"),
            ("Events", "#events", "hub 1199"),
            ("Overview", "#actors", "reader running 1"),
            ("Overview", "#audit", "the reader was killed by signal 9"),
        ]:
            console.click("#tabs a", page)
            console.expect(selector, shown)
        wait_for(lambda: node.fill("load", 100) and console.text("#peak") != "1")
        loaded = console.run("return performance.getEntriesByType('resource')")
        assert loaded and all(resource["name"].startswith(web.url) for resource in loaded)
        assert console.browser.get_log("browser") == []

        node.kill()
        console.expect("#outage", "The node is down")
        node.start()
        console.expect("#verdict, #outage", ["node healthy"])
    console.expect("#outage", "The HTTP service does not answer. What follows is from")


@pytest.mark.soak
def test_wrong_token_is_told_so_and_one_with_a_curly_quote_locks_nobody_out(console, hub, tmp_path):
    (tmp_path / "token").write_text("sesame")
    with serving(hub, "--token-file", tmp_path / "token") as web:
        console.url = web.url
        console.open("peers?only=problem")
        console.expect("#verdict", ["locked"])
        console.type("#token", "barley\n")
        console.expect("#login-note", "That token is wrong")
        console.type("#token", "“sesame”\n")
        console.expect("#login-note", "this one has “ (U+201C)")
        console.reload()
        console.type("#token", "sesame\n")
        console.expect("#peers td.name", [TROUBLED])
        console.reload()
        console.expect("#summary", [SUMMARY])
        assert "sesame" not in console.browser.current_url

        console.click("#lock")
        console.expect("#verdict", ["locked"])
        assert TROUBLED not in console.browser.page_source
        console.browser.get("about:blank")
