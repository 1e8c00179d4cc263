"""The `motionboard user` commands, for accounts and their access to licensed motion."""

import sys
from typing import Annotated, Any

import typer

from motionboard.cli import invitations
from motionboard.cli.common import Server, generate_password, open_local_site
from motionboard.evaluator.errors import MotionboardError

app = typer.Typer(help="Manage accounts.", no_args_is_help=True, rich_markup_mode=None)
app.command("invite")(invitations.create_invitation)
app.command("invitations")(invitations.list_invitations)
app.command("uninvite")(invitations.revoke_invitation)

PasswordStdin = Annotated[
    bool, typer.Option("--password-stdin", help="Read the password from standard input.")
]


@app.command("add")
def add_user(
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="Make it an admin.")] = False,
    password_stdin: PasswordStdin = False,
    server: Server = None,
) -> None:
    """Add an account. The last line printed is its API token."""
    password, password_line = _choose_password(password_stdin)
    if server:
        from motionboard.client.api import Client

        account = {"name": name, "password": password, "admin": admin}
        token = Client(server).call("POST", "/users", json=account)["token"]
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import tokens, users

            user = users.add_user(site, name, password, admin=admin)
            token = tokens.create_api_token(site, user, tokens.FIRST_TOKEN_NAME)
    print(f"Added {'admin' if admin else 'user'} {name}.{password_line}\nAPI token:\n{token}")


@app.command("password")
def set_password(name: str, password_stdin: PasswordStdin = False, server: Server = None) -> None:
    """Set an account's password, and revoke its log-ins and API tokens."""
    password, password_line = _choose_password(password_stdin)
    if server:
        _call_user_route(server, "PUT", name, "/password", json={"password": password})
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import passwords, users

            passwords.set_password(site, users.get_user(site, name), password, actor=None)
    print(f"Changed the password of {name}.{password_line}")


@app.command("allow")
def set_motion_grant(
    name: str,
    benchmarks: Annotated[list[str], typer.Argument(metavar="BENCHMARK...")],
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the permission.")] = False,
    server: Server = None,
) -> None:
    """Let an account download the licensed motion of these benchmarks."""
    if server:
        from motionboard.client.api import Client, quote_path_segment

        for benchmark in benchmarks:
            path = f"/benchmarks/{quote_path_segment(benchmark)}/access/{quote_path_segment(name)}"
            Client(server).call("DELETE" if revoke else "PUT", path)
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import users
            from motionboard.store.boards.service import load_benchmark
            from motionboard.store.challenges import data_access

            user = users.get_user(site, name)
            for loaded in [load_benchmark(site, benchmark) for benchmark in benchmarks]:
                data_access.set_motion_grant(site, user, loaded, not revoke, actor=None)
    print(f"{name} {'may no longer' if revoke else 'may'} download {', '.join(benchmarks)}.")


@app.command("allow-code")
def set_code_permission(
    name: str,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Revoke it, and cancel the account's pending code.")
    ] = False,
    server: Server = None,
) -> None:
    """Let an account submit code, which the site runs in its sandbox."""
    if server:
        _call_user_route(server, "PUT", name, "/code", json={"on": not revoke})
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import users

            users.set_code_permission(site, users.get_user(site, name), not revoke, actor=None)
    print(f"{name} {'may no longer' if revoke else 'may'} submit code.")


@app.command("admin")
def set_admin(
    name: str,
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the role.")] = False,
    server: Server = None,
) -> None:
    """Make an account an admin."""
    if server:
        _call_user_route(server, "PUT", name, "/admin", json={"on": not revoke})
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import users

            users.set_admin(site, users.get_user(site, name), not revoke, actor=None)
    print(f"{name} is {'no longer' if revoke else 'now'} an admin.")


@app.command("suspend")
def set_suspended(
    name: str,
    restore: Annotated[bool, typer.Option("--restore", help="End the suspension.")] = False,
    server: Server = None,
) -> None:
    """Disable an account's log-ins and tokens. Its entries stay visible."""
    if server:
        _call_user_route(server, "PUT", name, "/suspended", json={"on": not restore})
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import users

            users.set_suspended(site, users.get_user(site, name), not restore, actor=None)
    print(f"{'Restored' if restore else 'Suspended'} {name}.")


@app.command("reset-link")
def create_reset_link(name: str, server: Server = None) -> None:
    """Print a link with which an account's owner can choose a password."""
    if server:
        link = _call_user_route(server, "POST", name, "/reset-link")["link"]
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import passwords, users

            path = passwords.create_reset_link(site, users.get_user(site, name), actor=None)
            link = site.settings.build_url(path)
    invitations.print_link(f"This sets the password of {name} once, within a day", link)


@app.command("delete")
def delete_user(
    name: str,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    password_stdin: PasswordStdin = False,
    server: Server = None,
) -> None:
    """Delete an account, and erase what it submitted outside a team.

    With --server, deleting your own asks for its password or, if it has none, its name.
    """
    if not yes:
        if not _has_terminal():
            raise MotionboardError(f"This permanently deletes {name} and its entries. Add --yes.")
        typer.confirm(f"Permanently delete {name} and its entries?", abort=True, err=True)
    if server:
        from motionboard.client.api import Client

        if Client(server).call("GET", "/me")["name"].lower() == name.lower():
            body = {"confirmation": _read_own_password(password_stdin)}
            Client(server).call("POST", "/me/deletion", json=body)
        else:
            _call_user_route(server, "DELETE", name)
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import users
            from motionboard.store.maintenance import account_deletion

            account_deletion.delete_user(site, users.get_user(site, name), actor=None)
    print(f"Deleted {name}.")


def _call_user_route(
    server: str, method: str, name: str, suffix: str = "", **request: object
) -> Any:
    from motionboard.client.api import Client, quote_path_segment

    return Client(server).call(method, f"/users/{quote_path_segment(name)}{suffix}", **request)


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _read_own_password(from_stdin: bool) -> str:
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n")
    if not _has_terminal():
        raise MotionboardError(
            "Deleting your own account needs its password: use --password-stdin."
        )
    return str(typer.prompt("Password (or your name, if you have none)", hide_input=True, err=True))


def _choose_password(from_stdin: bool) -> tuple[str, str]:
    """Return the password, and a line that shows it if it was generated."""
    typed = ""
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n"), ""
    if _has_terminal():
        typed = typer.prompt(
            "Password (leave empty to generate one)",
            default="",
            show_default=False,
            hide_input=True,
            confirmation_prompt=True,
            err=True,
        )
    generated = generate_password()
    return (typed, "") if typed else (generated, f"\nPassword: {generated}")
