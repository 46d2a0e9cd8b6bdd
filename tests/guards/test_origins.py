"""Web pages of other origins, in real Chromium and by their headers."""

import http.client
import json
import threading
from argparse import ArgumentTypeError
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from npu_serving.transport.origins import Origins, read_origin
from tests.support import onnx_models
from tests.support.browser import chromium
from tests.support.server import INFERENCE, as_json, serving

KEY = "5e" * 16
BODY = json.dumps(as_json({"x": onnx_models.rows(1)}))
POST = """async ([url, body, options]) => {
    const reply = await fetch(url, {method: "POST", body, ...options}).catch(() => null);
    return reply && [reply.status, reply.headers.has("X-Request-Id")];
}"""


@contextmanager
def other_site(upstream=None):
    """Empty pages; or a proxy that, as nginx does by default, sends the upstream's own Host."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, body = self.relay() if upstream else (200, "text/html", b"")
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def relay(self):
            del self.headers["Host"]
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(http.client.HTTPConnection("127.0.0.1", upstream)) as line:
                line.request(self.command, self.path, body, dict(self.headers))
                reply = line.getresponse()
                return reply.status, reply.headers["Content-Type"], reply.read()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        try:
            yield site.server_port
        finally:
            site.shutdown()


@pytest.fixture(scope="module")
def page():
    with chromium("--host-resolver-rules=MAP *.test 127.0.0.1") as browser:
        yield browser.new_page()


@pytest.fixture(scope="module")
def server(affine_model):
    with serving("--model", affine_model) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("host", ["127.0.0.1", "models.test"], ids=["Sec-Fetch-Site", "Origin"])
def test_a_page_of_another_origin_runs_nothing(server, page, host):
    def counts():
        refused = server.metric("npu_serving_failures_total", cause="forbidden")
        return server.metric("npu_serving_requests_total"), refused

    url, (runs, refused) = f"http://{host}:{server.port}{INFERENCE}", counts()
    with other_site() as port:
        page.goto(f"http://{host}:{port}")
        page.evaluate(POST, [url, BODY, {"mode": "no-cors"}])
        page.evaluate(POST, [url, BODY, {"mode": "no-cors", "referrerPolicy": "no-referrer"}])
        assert page.evaluate(POST, [url, BODY, {"headers": {"X-Npu-Serving-Page": "1"}}]) is None

    assert counts() == (runs, refused + 3)


@pytest.mark.slow
def test_a_link_from_another_site_opens_our_page(server, page):
    with other_site() as port:
        page.goto(f"http://localhost:{port}")
        page.set_content(f'<a href="http://127.0.0.1:{server.port}/">Status</a>')
        page.get_by_role("link").click()

        expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=60_000)


@pytest.mark.slow
def test_our_page_works_behind_a_plain_proxy_that_hides_its_host(server, page):
    with other_site(server.port) as port:
        page.goto(f"http://proxy.test:{port}")
        page.get_by_role("button", name="Send").click()

        expect(page.locator("#answer-state")).to_contain_text("answered", timeout=60_000)
        page.goto("about:blank")


@pytest.mark.slow
def test_a_name_that_is_pointed_at_loopback_manages_nothing(server, page):
    page.goto(f"http://rebound.test:{server.port}/metrics")

    assert page.evaluate(POST, ["/v2/logging", '{"log_info": true}', {}]) == [403, True]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_an_allowed_origin_gets_cors_and_still_needs_a_key(affine_model, page, workers):
    with other_site() as port:
        flags = ["--allow_origin", f"HTTP://App.test:{port}/", "--workers", workers]
        with serving("--model", affine_model, *flags, env={"NPU_SERVING_API_KEYS": KEY}) as server:
            url = f"http://models.test:{server.port}{INFERENCE}"
            headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}

            page.goto(f"http://app.test:{port}")
            assert page.evaluate(POST, [url, BODY, {"headers": headers}]) == [200, False]
            assert page.evaluate(POST, [url, BODY, {}]) == [401, True]
            page.goto(f"http://other.test:{port}")
            assert page.evaluate(POST, [url, BODY, {"headers": headers}]) is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "null"}, 403),
        ({"Origin": "http://a.test", "Host": "a.test:81"}, 403),
        ({"Origin": "http://a.test", "Host": "a.test", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Origin": "http://a.test", "Host": "a.test"}, 200),
        ({"Origin": "https://a.test", "X-Forwarded-Host": "a.test, inner"}, 200),
        ({"Origin": "https://a.test", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_a_post_is_judged_by_the_browsers_word_or_else_by_its_host(server, headers, status):
    assert server.request("POST", INFERENCE, BODY, headers)[0] == status
    assert server.request("POST", INFERENCE, iter([BODY.encode()]), headers)[0] == status


def test_an_origin_is_read_as_a_browser_spells_it():
    assert read_origin("https://A.test:443/") == "https://a.test"
    assert b"Origin: http://a.test\r\n" in Origins(["*"]).reply_lines({b"origin": b"http://a.test"})
    for text in ("a.test", "https://a.test/app", "https://*.test", "null"):
        with pytest.raises(ArgumentTypeError, match="expected an origin"):
            read_origin(text)
