"""Sends the requests that change state, over REST and as forms, in an order in which they apply."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.speed import datasets
from benchmarks.speed.route_environment import PASSWORD, RouteEnvironment
from motionboard.store.accounts import passwords, users

_BOARD = "/api/v1/benchmarks/{name}"
_ROUND_COUNT = 3


def send_write_requests(environment: RouteEnvironment) -> None:
    """Send each repeatable request in several rounds, and finally delete both boards."""
    for number in range(_ROUND_COUNT):
        _change_entries(environment)
        _change_board(environment, number)
        _change_teams(environment, number)
        _manage_users(environment, number)
        _queue_runs_and_imports(environment, number)
    _change_own_account(environment)
    _send_refused_requests(environment)
    send, (api_draft, page_draft) = environment.send, environment.draft_ids
    options = {"dataset": "custom", "name": "restarted"}
    send("POST /api/v1/imports/{id}/start", id=api_draft, json=options)
    send("POST /admin/imports/{id}", id=page_draft, form=options | {"name": "again"})
    send(f"POST {_BOARD}/rescore", name="cup")
    send("POST /admin/benchmarks/{name}/rescore", form={})
    send(f"DELETE {_BOARD}", name="cup", params={"confirm": "cup"})
    send("POST /admin/benchmarks/{name}/delete", form={"confirm": "open"})


def _change_entries(environment: RouteEnvironment) -> None:
    send, sample = environment.send, environment.benchmarks["open"].sample_path
    change = partial(send, id=environment.submission_ids["open"][0])
    change("PATCH /api/v1/submissions/{id}", json={"description": "Edited"})
    change("POST /submissions/{id}", form={"description": "", "original.description": "Edited"})
    for action in "withdraw", "publish", "anonymise", "reveal":
        change("POST /api/v1/submissions/{id}/{action}", action, action=action)
    for action in "withdraw", "publish":
        change("POST /submissions/{id}/{action}", action, action=action, form={})
    change("PUT /api/v1/submissions/{id}/hidden", json={"reason": "To be timed"})
    change("POST /admin/entries/{id}", form={"hidden": False})
    change("DELETE /api/v1/submissions/{id}/hidden")

    def cancel_submission(submission_id: int) -> None:
        send("POST /api/v1/submissions/{id}/{action}", "cancel", id=submission_id, action="cancel")

    cancel_submission(environment.submit_file(environment.entry_file, "code")["id"])
    content = sample.read_bytes()
    upload = {"method": "Parts", "files": [{"name": sample.name, "size": len(content)}]}
    upload_id = send(f"POST {_BOARD}/uploads", json=upload)["id"]
    send("PUT /api/v1/uploads/{id}/files/{index}", id=upload_id, index=0, content=content)
    cancel_submission(send("POST /api/v1/uploads/{id}/complete", id=upload_id)["id"])
    send("DELETE /api/v1/uploads/{id}", id=upload_id)
    files = {"files": (sample.name, content)}
    send("POST /benchmarks/{name}/submit", data={"method": "Form"}, files=files)


def _change_board(environment: RouteEnvironment, number: int) -> None:
    send, page = environment.send, "POST /admin/benchmarks/{name}"
    send(f"PATCH {_BOARD}", json={"title": f"Title {number}"})
    send(f"PATCH {_BOARD}/rules", json={"team_size": 5 + number})
    send(f"PUT {_BOARD}/access", json={"motion_open": True, "futures_open": True})
    send(f"PUT {_BOARD}/licence", json={"text": f"Licence {number}"})
    send(page, form={"title": "Edited", "original.title": f"Title {number}"})
    for is_archived in True, False:
        send(f"{page}/archive", form={"on": is_archived})
    send(f"PUT {_BOARD}/access/{{user}}", name="cup", user="spare")
    send(f"DELETE {_BOARD}/access/{{user}}", name="cup", user="spare")
    send(f"{page}/users/{{user}}", name="cup", user="spare", form={"on": True})
    grant = {"user": "spare", "count": 1}
    send(f"POST {_BOARD}/attempts", json=grant)
    send(f"DELETE {_BOARD}/attempts/{{user}}", user="spare")
    send(f"{page}/attempts", form=grant)
    send(f"{page}/attempts/revoke", form={"user": "spare"})


def _change_teams(environment: RouteEnvironment, number: int) -> None:
    send, member_name = environment.send, f"cup-{900 * environment.scale + number}"
    as_founder = partial(send, token=environment.issue_token("spare"))
    as_member = partial(send, token=environment.issue_token(member_name))
    as_founder(f"POST {_BOARD}/team", json={"name": f"API {number}"})
    as_founder(f"POST {_BOARD}/team/code")
    as_member("POST /api/v1/teams/{code}", code=as_founder(f"GET {_BOARD}/team")["code"])
    send(f"DELETE {_BOARD}/teams/members/{{user}}", user=member_name)
    as_founder(f"DELETE {_BOARD}/team")
    as_founder("POST /benchmarks/{name}/team", form={"team": f"Page {number}"})
    as_founder("POST /benchmarks/{name}/team/code", form={})
    as_member("POST /teams/{code}", code=as_founder(f"GET {_BOARD}/team")["code"], form={})
    send("POST /admin/benchmarks/{name}/teams", form={"user": member_name})
    as_founder("POST /benchmarks/{name}/team/leave", form={})


def _manage_users(environment: RouteEnvironment, number: int) -> None:
    """Change and delete two accounts that have an entry each."""
    send = environment.send
    send("POST /api/v1/users", json={"name": f"api{number}", "password": PASSWORD})
    send("POST /admin/users", form={"name": f"page{number}"})
    over_rest = partial(send, name=f"open-{2 * number}")
    over_rest("PUT /api/v1/users/{name}/password", json={"password": PASSWORD})
    over_rest("POST /api/v1/users/{name}/reset-link")
    for switch in "code", "admin", "suspended":
        over_rest(f"PUT /api/v1/users/{{name}}/{switch}", json={"on": True})
    over_rest("DELETE /api/v1/users/{name}")
    for suffix in "/reset-link", "/code", "", "/suspension", "/delete":
        route = f"POST /admin/users/{{user}}{suffix}"
        send(route, user=f"open-{2 * number + 1}", form={"on": True})
    send("PUT /api/v1/signup-mode", json={"mode": "invited"})
    send("POST /admin/signup-mode", form={"mode": "open"})
    send("POST /api/v1/invitations", json={})
    send("POST /admin/invitations", form={})
    first, second = send("GET /api/v1/invitations")
    send("DELETE /api/v1/invitations/{id}", id=first["id"])
    send("POST /admin/invitations/{id}/revoke", id=second["id"], form={})


def _queue_runs_and_imports(environment: RouteEnvironment, number: int) -> None:
    send = environment.send

    def find_newest_id(route: str) -> int:
        return int(max(item["id"] for item in send(route)))

    run_id = send(f"POST {_BOARD}/runs", json={"model": "tandem"})["id"]
    send("POST /api/v1/runs/{id}/cancel", id=run_id)
    send("POST /admin/training", form={"benchmark": "open", "model": "tandem"})
    send("POST /runs/{id}/cancel", id=find_newest_id("GET /api/v1/runs"), form={})
    directory = datasets.ensure_custom_files(environment.scale)
    options = {"dataset": "custom", "name": f"queued{number}"}
    send("POST /admin/imports", form=options | {"directory": directory.name})
    send("POST /admin/imports/{id}/cancel", id=find_newest_id("GET /api/v1/imports"), form={})
    archive = Path(shutil.make_archive(str(environment.site.home), "tar", directory))
    files = [{"name": archive.name, "size": archive.stat().st_size}]
    upload_id = send("POST /api/v1/imports/uploads", json=options | {"files": files})["id"]
    route = "PUT /api/v1/uploads/{id}/files/{index}"
    send(route, "of a dataset", id=upload_id, index=0, content=archive.read_bytes())
    import_id = send("POST /api/v1/uploads/{id}/import", id=upload_id, json=options)["id"]
    send("POST /api/v1/imports/{id}/cancel", id=import_id)


def _send_refused_requests(environment: RouteEnvironment) -> None:
    """Request the routes that succeed only with a trained model or an identity provider."""
    send, steering = environment.send, {"scene": "park", "index": 0, "sample": 0, "offsets": [0]}
    send(
        "POST /api/v1/submissions/{id}/steer",
        id=environment.submission_ids["open"][0],
        json=steering,
    )
    send("POST /api/v1/runs/{id}/promote", id=1)
    send("POST /runs/{id}/promote", id=1, form={})
    for path in "/login/oidc/signup", "/login/oidc/link", "/account/unlink":
        send(f"POST {path}", form={})


def _change_own_account(environment: RouteEnvironment) -> None:
    """Send each request once, since most of its time is the hashing of a password."""
    site, as_visitor = environment.site, partial(environment.send, token="")

    def sign_up(name: str) -> Callable[..., Any]:
        as_visitor("POST /signup", form={"username": name, "password": PASSWORD})
        return partial(environment.send, token=environment.issue_token(name))

    sign_up("first")("POST /api/v1/me/deletion", json={"confirmation": PASSWORD})
    sign_up("second")("POST /account/delete", form={"confirmation": PASSWORD})
    as_owner = sign_up("third")
    as_owner("POST /api/v1/tokens", json={"name": "API"})
    as_owner("POST /account/tokens", form={"name": "Page"})
    ids = {token["name"]: token["id"] for token in as_owner("GET /api/v1/tokens")}
    as_owner("DELETE /api/v1/tokens/{id}", id=ids["API"])
    as_owner("POST /account/tokens/{id}/revoke", id=ids["Page"], form={})
    as_owner("POST /account/address", form={"email": "third@example.org", "current": PASSWORD})
    as_owner("POST /account/mail", form={})
    as_owner("POST /account/password", form={"current": PASSWORD, "password": PASSWORD + "!"})
    as_visitor("POST /confirm", params={"code": environment.issue_address_code()}, form={})
    as_visitor("POST /forgot", form={"who": "spare"})
    link = passwords.create_reset_link(site, users.get_user(site, "third"), actor=None)
    as_visitor("POST /reset", params=httpx2.URL(link).params, form={"password": PASSWORD})
    as_visitor("POST /login", form={"username": "third", "password": PASSWORD})
    as_visitor("POST /logout")
