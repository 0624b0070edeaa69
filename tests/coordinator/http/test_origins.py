"""Which web pages and apps may call the API: by their headers, and in headless Chromium."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright
from starlette.responses import Response
from starlette.testclient import TestClient

from kvrelay_coordinator.api.http.origins import CheckOrigin
from tools import program

OWN, LISTED = "http://127.0.0.1:8080", "https://chat.example.com"
JSON = {"content-type": "application/json"}
PROXIED = {"origin": "http://llm.example.com", "x-forwarded-for": "10.0.0.1"}
QUIET = ["--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-component-update"]


def client(*origins):
    return TestClient(CheckOrigin(Response(), origins), base_url=OWN)


@pytest.mark.parametrize(
    ("headers", "by_default", "with_a_list", "own_page_only"),
    [
        ({}, True, True, True),
        ({"origin": OWN}, True, True, True),
        ({"origin": LISTED}, False, True, False),
        ({"origin": "http://localhost:3000"}, False, False, False),
        ({"origin": "http://other.example", **JSON}, False, False, False),
        ({"origin": f"{LISTED}.other.example"}, False, False, False),
        ({"origin": "null"}, False, False, False),
        ({"sec-fetch-site": "cross-site"}, True, True, False),
        # Desktop apps.
        ({"origin": "app://obsidian.md"}, True, True, False),
        ({"origin": "vscode-webview://1a2b"}, True, True, False),
        ({"origin": "http://tauri.localhost"}, True, True, False),
        ({"origin": "null", "authorization": "Bearer none"}, True, False, False),
        # Reverse proxies, which keep the name or replace it.
        ({"host": "llm.example.com"}, True, True, False),
        ({"host": "llm.example.com", "origin": "https://llm.example.com"}, True, False, False),
        ({"origin": "https://llm.example.com", "sec-fetch-site": "same-origin"}, True, False, False),
        ({**PROXIED, "x-forwarded-host": "llm.example.com"}, True, False, False),
        ({**PROXIED, **JSON}, True, False, False),
        ({**PROXIED, "authorization": "Basic YTpi"}, False, False, False),
        # A site that points its own name at this machine.
        ({"host": "other.example:8080", "origin": "http://other.example:8080", "x-api-key": "a"}, False, False, False),
    ],
    ids=str,
)
def test_who_may_post(headers, by_default, with_a_list, own_page_only):
    settings = ([], [LISTED], ["localhost"], ["*"])
    statuses = [client(*origins).post("/completion", headers=headers).status_code for origins in settings]
    assert statuses == [200 if may else 403 for may in (by_default, with_a_list, own_page_only, True)]


def test_only_a_listed_origin_passes_a_preflight():
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    allowed = client(f"{LISTED}/").options("/v1/messages", headers={"origin": LISTED, **asking})
    assert [allowed.headers[f"access-control-allow-{name}"] for name in ("origin", "headers")] == [
        LISTED,
        "authorization",
    ]
    refused = client().options("/v1/messages", headers={"origin": "app://obsidian.md", **asking})
    assert (refused.status_code, "--cors-origins" in refused.text) == (403, True)


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_in_a_browser_a_listed_page_streams_and_another_starts_nothing(rig, pair, front, front_of, site):
    welcoming = front_of(rig.coordinator([pair.decode], http="127.0.0.1:0", cors_origins=site, api_key="secret"))
    script = """async ([address, options]) => {
        const body = JSON.stringify({ prompt: "Hi", regex: "ok", stream: true });
        const response = await fetch(`http://${address}/v1/completions`, { method: "POST", body, ...options });
        return [response.status, await response.text(), response.headers.get("x-request-id")];
    }"""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium"), args=QUIET) as browser,
    ):
        tab, before = browser.new_page(), pair.client.status().requests
        tab.goto(site)
        with tab.expect_response("**/v1/completions") as blind:
            tab.evaluate(script, [front.address, {"mode": "no-cors"}])
        assert (blind.value.status, pair.client.status().requests) == (403, before)
        with pytest.raises(Exception, match="Failed to fetch"):
            tab.evaluate(script, [front.address, {"headers": JSON}])
        assert tab.evaluate(script, [welcoming.address, {}])[0] == 401
        status, events, request_id = tab.evaluate(
            script, [welcoming.address, {"headers": {"authorization": "Bearer secret", **JSON}}]
        )
        assert (status, events.endswith("data: [DONE]\n\n"), request_id in events) == (200, True, True)
