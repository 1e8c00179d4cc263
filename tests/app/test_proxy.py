"""The site behind nginx with the documented configuration, and its security headers."""

import json
import re
import shutil
import ssl
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect

from benchmarks.stack import find_free_port, is_responding, wait_until
from motionboard.app.templating import templates
from tests.support.predictions import encode_npz, predict_damped, predict_each_scene
from tests.support.servers import PASSWORD, create_installation, require_installed

OPERATING_DOCS = Path(__file__).parents[2] / "docs" / "operating.md"


def start_nginx(site, directory, port):
    executable = require_installed(
        shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx"
    )
    certificate_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout board.key -out board.pem -subj /CN=board"
    )
    certificate_command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(certificate_command.split(), cwd=directory, check=True, capture_output=True)
    [server] = re.findall(r"(?s)```nginx\n(.*?)```", OPERATING_DOCS.read_text())
    replacements = {
        "443": f"127.0.0.1:{port}",
        "/etc/ssl": str(directory),
        ":8000": f":{site.port}",
    }
    server = re.sub("|".join(replacements), lambda match: replacements[match[0]], server)
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temp_paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    foreground = "daemon off; master_process off; pid pid; events {}"
    (directory / "nginx.conf").write_text(
        f"{foreground} http {{ access_log off; {temp_paths} {server} }}"
    )
    site.spawn_process([executable, "-p", directory, "-c", "nginx.conf", "-e", "nginx.log"])
    wait_until(lambda: is_responding(f"https://127.0.0.1:{port}/healthz"))


@pytest.fixture(scope="module")
def proxy(request, tmp_path_factory, synthetic_benchmark):
    directory, port = tmp_path_factory.mktemp("proxied"), find_free_port()
    url = f"https://127.0.0.1:{port}"
    with create_installation(
        request, "embedded", directory, public_url=url, log_format="json"
    ) as site:
        board = site.add_benchmark(synthetic_benchmark)
        site.start()
        start_nginx(site, directory, port)
        ssl_context = ssl.create_default_context(cafile=directory / "board.pem")

        def create_client(address="127.0.0.2", base_url=url):
            transport = httpx2.HTTPTransport(verify=ssl_context, local_address=address)
            return httpx2.Client(base_url=base_url, transport=transport, timeout=60)

        yield SimpleNamespace(site=site, url=url, board=board, create_client=create_client)


def test_login_upload_and_cross_origin_badge_work_through_proxy(proxy, browser):
    admin, console_errors = proxy.site.create_account(admin=True), []
    content = encode_npz(predict_each_scene(proxy.board, predict_damped))
    assert len(content) > 2**20, "the upload must exceed nginx's default limit"
    with browser.new_context(
        base_url=proxy.url, ignore_https_errors=True, reduced_motion="reduce"
    ) as context:
        page = context.new_page()
        context.on(
            "console",
            lambda message: message.type == "error" and console_errors.append(message.text),
        )
        page.goto(f"/benchmarks/{proxy.board.name}/submit")
        page.get_by_label("User name").fill(admin.name)
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_label("Method name").fill("Proxied")
        assert {(item["secure"], item["httpOnly"]) for item in context.cookies()} == {(True, True)}
        page.set_input_files(
            "[name=files]", {"name": "x.npz", "mimeType": "a/b", "buffer": content}
        )
        page.get_by_role("button", name="Upload and score").click()
        expect(page.get_by_text(f"{proxy.url}/results/").first).to_be_attached(timeout=60_000)
        badge = f"{page.url}/badge.svg"
        # Use a new page, because the first reloads itself when the analysis finishes.
        page = context.new_page()
        page.goto("/docs")
        page.locator(".opblock-summary").first.click()
        expect(page.get_by_role("button", name="Try it out")).to_be_visible()
        assert console_errors == []

        # nginx's error page for plain HTTP has another origin and no Content-Security-Policy.
        page.goto(proxy.url.replace("https", "http"))
        page.set_content(f'<img src="{badge}">')
        assert page.locator("img").evaluate("(image) => image.naturalWidth") > 0


def test_redirects_and_origin_check_use_public_url(proxy):
    http, forged_headers = proxy.create_client(), {"Host": "other.example"}
    assert (
        http.get("/published/", headers=forged_headers).headers["location"]
        == f"{proxy.url}/published"
    )
    credentials = {"name": "nobody", "password": PASSWORD}
    for origin in proxy.url, proxy.url.replace("https", "http"), "https://other.example":
        response = http.post(
            "/login", data=credentials, headers=forged_headers | {"Origin": origin}
        )
        assert ("from another site" in response.text) == (origin != proxy.url)


def test_forwarded_address_is_trusted_only_from_proxy(proxy):
    def attempt_login(address, forwarded_for, base_url=proxy.url):
        credentials = {"name": "guessed", "password": PASSWORD}
        http = proxy.create_client(address, base_url)
        return http.post(
            "/login", data=credentials, headers={"X-Forwarded-For": forwarded_for}
        ).status_code

    statuses = [attempt_login("127.0.0.3", f"192.0.2.{index}") for index in range(11)]
    assert statuses.index(429) == 10
    assert attempt_login("127.0.0.3", "192.0.2.99", proxy.site.url) == 429
    assert attempt_login("127.0.0.4", "127.0.0.3") == statuses[0]
    lines = map(json.loads, proxy.site.log_path.read_text().splitlines())
    assert {line["client"] for line in lines if line.get("status") == 429} == {"127.0.0.3"}


def test_every_response_has_documented_security_headers_once(proxy):
    [policy] = re.findall("(?m)^default-src.*", OPERATING_DOCS.read_text())
    http, board = proxy.create_client(), f"/benchmarks/{proxy.board.name}"
    responses = [http.get(path) for path in (board, board, "/static/site.css", "/api/v1/missing")]
    responses.append(http.post("/login", data={"name": "x" * 2**18}))
    assert [item.status_code for item in responses] == [200, 200, 200, 404, 413]
    for item in responses:
        assert item.headers.get_list("content-security-policy") == [policy]
        assert item.headers["x-content-type-options"] == "nosniff"
        assert item.headers["strict-transport-security"] == "max-age=31536000"


def test_templates_have_no_inline_scripts_or_styles():
    inline = re.compile(r"\s(style|on[a-z]+)=[\"']|<style|<script(?![^>]*(src=|application/json))")
    sources = {
        name: templates.loader.get_source(templates, name)[0] for name in templates.list_templates()
    }
    # The report is a self-contained file, which the site never serves.
    inline_names = [name for name, source in sources.items() if inline.search(source)]
    assert inline_names == ["comparison/report.html"]
