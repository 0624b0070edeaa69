"""The live page, in headless Chromium."""

import re
import zipfile

import httpx
import pytest
from hatchling.builders.wheel import WheelBuilder
from playwright.sync_api import expect, sync_playwright

from coordinator.observe.watched import KEY, MODEL, OTHER_KEY, bearer
from kvrelay_coordinator.api.http import page as files
from support import fresh_prompt
from tools import ROOT, program

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium"), args=QUIET) as b,
    ):
        yield b


@pytest.fixture
def tab(browser, watched):
    """The test fails if a script does, if the page breaks its own policy, or if it asks another host for anything."""
    with browser.new_context(base_url=str(watched.http.base_url)) as context:
        tab, urls, complaints = context.new_page(), [], []
        tab.on("request", lambda request: urls.append(request.url))
        tab.on("pageerror", complaints.append)
        tab.on("console", lambda line: "Failed to load resource" in line.text or complaints.append(line.text))
        tab.goto("/")
        yield tab
        assert not complaints
        assert all(url.startswith(str(watched.http.base_url)) and KEY not in url for url in urls)


def log_in(tab, key=KEY):
    tab.get_by_label("API key").fill(key)
    tab.keyboard.press("Enter")


@pytest.fixture
def page(tab):
    log_in(tab)
    expect(tab.locator("#health")).to_have_text("2 of 2 workers ready")
    return tab


def test_nothing_shows_without_the_key(tab):
    for wrong in ("wrong", "clé…"):
        log_in(tab, wrong)
        expect(tab.get_by_role("alert")).to_have_text("That key is wrong.")
        assert "decode-0" not in tab.content()
    log_in(tab)
    expect(tab.locator(".worker h3")).to_have_text(["prefill-0", "decode-0"])
    tab.reload()
    tab.get_by_role("button", name="Forget key").click()
    expect(tab.get_by_label("API key")).to_be_visible()
    assert "decode-0" not in tab.content()


def test_another_clients_request_is_a_waterfall_without_its_text(page, watched):
    body = {"prompt": "a private prompt " * 40, "max_tokens": 50, "ignore_eos": True}
    response = watched.http.post("/v1/completions", json=body, headers=bearer(OTHER_KEY))
    page.get_by_label("Filter requests").fill(response.json()["id"])
    row = page.locator(".request")
    expect(row.locator(".dot.good")).to_have_count(1)
    expect(row.locator("summary")).to_contain_text("prefill-0 → decode-0")
    page.get_by_role("button", name="Pause").click()
    bars = [(bar.get_attribute("class"), bar.bounding_box()) for bar in row.locator(".lane i").all()]
    assert [phase for phase, _ in bars] == ["tokenize", "queue", "prefill", "transfer", "decode"]
    assert [box["x"] for _, box in bars] == sorted(box["x"] for _, box in bars)
    share = (
        response.json()["kvrelay"]["prefill_ms"]
        / watched.logged(watched.pair.coordinator, response.headers["x-request-id"])[0]["total_ms"]
    )
    assert bars[2][1]["width"] / row.locator(".track").bounding_box()["width"] == pytest.approx(share, abs=0.02)
    row.locator("summary").click()
    expect(row.get_by_text(response.headers["x-request-id"])).to_be_visible()
    assert "private" not in page.content()


def test_a_prompt_streams_as_text_and_can_be_stopped(page, watched):
    def force_markup(route):
        route.continue_(post_data=route.request.post_data_json | {"grammar": f'root ::= "{MARKUP}"'})

    page.route("**/v1/chat/completions", force_markup, times=1)
    page.get_by_label("Try a prompt").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#answer-note")).to_contain_text("prefill-0 → decode-0")
    expect(page.locator("#answer")).to_have_text(MARKUP)
    expect(page.locator("#about")).to_contain_text(MODEL)
    assert page.locator("main img, body b").count() == 0

    def never_end(route):
        route.continue_(post_data=route.request.post_data_json | {"grammar": 'root ::= "a"{3000}', "max_tokens": 3000})

    page.route("**/v1/completions", never_end, times=1)
    page.get_by_label("no chat template").check()
    with watched.held_streams():
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_have_text(re.compile("^aa+$"))
        expect(page.locator(".worker").nth(1).locator(".slots .decode")).to_have_count(1)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".request summary").first).to_contain_text("cancelled")

    page.get_by_label("Try a prompt").fill("a" * 5000)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer-note.bad")).to_contain_text("maximum context length")


def test_links_troubles_and_a_silent_coordinator(page, watched):
    def troubled(route):
        state = route.fetch().json()
        state["workers"][0] |= {"id": MARKUP, "state": "unreachable"}
        state["links"][0] |= {"state": "unreachable", "detail": MARKUP}
        state["links"][1] |= {"bytes_per_s": 125e6}
        state["mismatches"] = [{"sender": "a", "receiver": "b", "differences": [MARKUP]}]
        route.fulfill(json=state)

    page.route("**/live/state", troubled)
    expect(page.locator("#health")).to_have_text("1 of 2 workers ready")
    expect(page.locator(".link")).to_contain_text([f"mismatch{MARKUP}", f"unreachable{MARKUP}", "125 MB/s"])
    expect(page.locator(".worker h3").first).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0

    def silent(route):
        route.abort()

    page.route("**/live/state", silent)
    expect(page.locator("#health")).to_have_text("the coordinator does not answer")
    page.unroute("**/live/state", silent)
    expect(page.locator("#health")).to_have_text("1 of 2 workers ready")
    page.unroute_all(behavior="wait")


def test_dark_light_and_narrow(watched, page):
    watched.pair.client.generate(fresh_prompt(10), max_tokens=1)
    page.locator(".request summary").first.click()
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colors = page.evaluate("['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])")
        brightness[scheme] = [sum(map(int, re.findall(r"\d+", color))) > 380 for color in colors]
    assert brightness == {"light": [False, True], "dark": [True, False]}
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.evaluate("document.querySelector('.request .track').clientWidth") > 250


def ended(number, **fields):
    """A request as /live/state gives it."""
    lanes = [[["tokenize", "", 0, 20], ["queue", "", 20, 90], ["prefill", "w", 90, 300], ["decode", "w", 300, 900]]]
    request = {"id": f"{number:08x}" * 3, "started": 1e9 + number, "outcome": "ok", "total_ms": 900, "lanes": lanes}
    request |= {"route": "remote", "prefill_worker": "kvrelay-prefill-0:50061", "route_reason": "faster", "choices": 1}
    request |= {"decode_worker": "kvrelay-decode-11:50061", "prompt_tokens": 120_000, "generated_tokens": 16_000}
    return request | {"cached_tokens": 0, "workers": [], "fallback_details": [], "first_token_ms": 300} | fields


@pytest.fixture
def overrides(page):
    """What is put in here overrules the coordinator's state."""
    overrides = {}
    page.route("**/live/state", lambda route: route.fulfill(json=route.fetch().json() | overrides))
    yield overrides
    page.unroute_all(behavior="wait")


def test_requests_are_found_by_a_lost_worker_or_as_failed_and_an_open_one_stays(page, overrides):
    loss = {"reason": "worker_lost", "worker": "dead-0", "detail": MARKUP, "choice": 0, "at_ms": 250}
    overrides["requests"] = [
        ended(1, first_token_ms=100, workers=["dead-0", "decode-0"], fallbacks="worker_lost", fallback_details=[loss]),
        ended(2, first_token_ms=200, outcome="unavailable"),
        ended(3, first_token_ms=400, outcome="cancelled"),
        ended(4, first_token_ms=900),
    ]
    expect(page.locator(".tile", has_text="median").locator("strong")).to_have_text("300 ms")
    for wanted, number in [("failed", 2), ("dead-0", 1)]:
        page.get_by_label("Filter requests").fill(wanted)
        expect(page.locator(".who")).to_have_text([f"{number:08x}"])
    page.locator(".request summary").click()
    cause = page.get_by_text(f"worker_lost on dead-0 after 250 ms: {MARKUP}")
    page.get_by_label("Filter requests").fill("")
    overrides["requests"] = [ended(number) for number in range(5, 105)]
    expect(page.locator(".request")).to_have_count(13)
    expect(cause).to_be_visible()
    page.locator(".request summary").last.click()
    expect(page.locator(".request")).to_have_count(12)


def test_nothing_is_cut_off_and_a_phone_shows_the_first_token(page, overrides):
    overrides["requests"] = [ended(1, outcome="deadline_exceeded", fallbacks="worker_lost,transfer_failed")]
    overrides["fallbacks"] = {"worker_lost": 1200, "transfer_failed": 340, "draining": 56}
    overrides["totals"] = {"ok": 1_234_567, "failed": 12_345, "cancelled": 23_456, "generated_tokens": 0, "handoffs": 0}
    expect(page.locator(".request summary")).to_contain_text(["deadline_exceeded"])
    cut_off = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.textContent)"
    for width in (1280, 900, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.locator(".tile > *, .route, .number, .who, html").evaluate_all(cut_off) == []
        expect(page.locator(".request summary").get_by_text("300 ms")).to_be_visible()


def test_a_double_click_sends_once_and_the_focus_is_kept(page, watched):
    sent, send = [], page.get_by_role("button", name="Send")

    def never_end(route):
        sent.append(route.request)
        route.continue_(post_data=route.request.post_data_json | {"grammar": 'root ::= "a"{3000}', "max_tokens": 3000})

    page.route("**/v1/chat/completions", never_end)
    page.get_by_label("Try a prompt").fill("hello")
    with watched.held_streams():
        send.dblclick(delay=50)
        expect(page.locator("#answer")).to_have_text(re.compile("^aa+$"))
        expect(send).to_be_focused()
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Try a prompt")).to_be_focused()
    assert len(sent) == 1


def test_the_shell_is_open_under_a_strict_policy(watched):
    for path in files.FILES:
        response = httpx.get(watched.url(watched.pair.coordinator, path), trust_env=False)
        policy = response.headers["content-security-policy"]
        assert (response.status_code, "default-src 'none'" in policy, "unsafe" in policy) == (200, True, False)


def test_the_page_is_in_the_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {f"kvrelay_coordinator/api/http/page/{name}" for name in files.FILES.values()} <= packed
