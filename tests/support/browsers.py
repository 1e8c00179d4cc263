"""Chromium, for the tests that need a browser."""

import shutil

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import require_installed

# The headless shell comes first, since it uses far less CPU time.
CHROMIUM_EXECUTABLES = "chromium-headless-shell", "chromium", "chromium-browser"
OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
# Each rule has one impact, so the others cannot give a serious violation and need not run.
_FIND_SERIOUS_VIOLATIONS = """async () => {
    const isSerious = (rule) => !["minor", "moderate"].includes(rule.impact);
    const skipped = axe._audit.rules.filter((rule) => !isSerious(rule));
    const rules = Object.fromEntries(skipped.map((rule) => [rule.id, { enabled: false }]));
    const { violations } = await axe.run({ rules, resultTypes: ["violations"] });
    return violations.filter(isSerious).map((rule) => [rule.id, rule.nodes[0].html]);
}"""

# The default of 5 s is too short for a page load on a busy machine.
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = require_installed(
        next(filter(None, map(shutil.which, CHROMIUM_EXECUTABLES)), None), "Chromium"
    )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_ARGUMENTS)


def list_serious_violations(page):
    """Return the rule and the first element of each serious or critical accessibility violation."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    return page.evaluate(_FIND_SERIOUS_VIOLATIONS)


def capture_canvas(page):
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
    return page.locator("canvas").evaluate("(canvas) => canvas.toDataURL()")
