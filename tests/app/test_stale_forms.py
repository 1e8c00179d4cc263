"""A form that was loaded before a setting changed cannot overwrite that setting."""

from html.parser import HTMLParser

import pytest

from motionboard.app.forms.posts import KEY_FIELD
from motionboard.store.evaluations.baselines import ensure_baseline_entries

pytestmark = pytest.mark.parametrize("server", ["embedded"], indirect=True)


class Form(HTMLParser):
    """The fields that a browser would post to `action` from the page in `response`."""

    def __init__(self, response, action):
        super().__init__()
        self.action, self.fields = action, {}
        self._is_inside, self._textarea_name = False, None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "form":
            self._is_inside = attributes.get("action") == self.action
        elif self._is_inside and tag in ("input", "textarea"):
            if attributes.get("type") != "checkbox" or "checked" in attributes:
                self.fields[attributes["name"]] = attributes.get("value", "")
            self._textarea_name = attributes["name"] if tag == "textarea" else None
        elif tag == "select":
            self._select_name = attributes.get("name")
        elif self._is_inside and "selected" in attributes:
            self.fields[self._select_name] = attributes["value"]

    def handle_data(self, data):
        if self._textarea_name:
            self.fields[self._textarea_name] = data

    def handle_endtag(self, tag):
        self._textarea_name = None

    def post(self, account, **edits):
        """An edit of None clears a checkbox. A post without its key needs no confirmation."""
        edits[KEY_FIELD] = None
        fields = {k: v for k, v in (self.fields | edits).items() if v is not None}
        data = {name: value.replace("\n", "\r\n") for name, value in fields.items()}
        return account.http.post(self.action, data=data)


def test_a_stale_rules_form_does_not_reopen_a_challenge(server, board, admin):
    path = f"/admin/benchmarks/{board.name}"
    form = Form(admin.http.get(path), path)
    assert form.post(admin, closes_at="now", required_level="verified").status_code == 303

    rejected = form.post(admin, team_size="3")
    assert rejected.status_code == 409
    assert "“required level” is now “verified”" in rejected.text
    assert ensure_baseline_entries(server.site, board).team_size == 10

    assert Form(rejected, form.action).post(admin).status_code == 303
    rules = admin.call_api("GET", f"/benchmarks/{board.name}/rules").json()
    assert (rules["phase"], rules["verified_only"], rules["team_size"]) == ("closed", True, 3)

    form = Form(admin.http.get(path), form.action)
    assert form.post(admin, closes_at="", required_level="predictions").status_code == 303
    rules = admin.call_api("GET", f"/benchmarks/{board.name}/rules").json()
    assert (rules["phase"], rules["verified_only"]) == ("open", False)


def test_a_stale_data_form_does_not_open_licensed_motion(server, board, admin):
    path = f"/admin/benchmarks/{board.name}"
    form = Form(admin.http.get(path), path)
    # The second post is a double click.
    for _ in range(2):
        assert form.post(admin, motion="true", licence="Line 1\nLine 2").status_code == 303
    form = Form(admin.http.get(path), path)
    assert form.post(admin, motion=None).status_code == 303

    rejected = form.post(admin, licence='CC BY <4.0>\n"Credit"')
    assert (rejected.status_code, "“motion” is now off" in rejected.text) == (409, True)
    assert Form(rejected, path).post(admin).status_code == 303
    stored = ensure_baseline_entries(server.site, board)
    assert (stored.motion_open, stored.licence) == (False, 'CC BY <4.0>\n"Credit"')

    # A page from an earlier release posts no original values.
    assert admin.http.post(path, data={"motion": "true", "licence": ""}).status_code == 409


def test_a_stale_or_invalid_edit_of_a_submission_keeps_the_typed_text(board, admin, owner):
    submission_id = owner.submit_predictions(board)["id"]
    path = f"/submissions/{submission_id}"
    form = Form(admin.http.get(path), path)
    assert form.post(owner, paper_url="https://example.org/paper").status_code == 303

    rejected = form.post(admin, description="Checked")
    assert rejected.status_code == 409
    invalid = Form(rejected, path).post(admin, code_url="no link")
    assert invalid.status_code == 422
    assert Form(invalid, path).post(admin, code_url="").status_code == 303
    report = owner.get_report(submission_id)
    assert (report["description"], report["paper_url"]) == ("Checked", "https://example.org/paper")
