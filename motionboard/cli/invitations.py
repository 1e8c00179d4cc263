"""The `motionboard user` commands that create, list and revoke invitations."""

from typing import Annotated

import typer

from motionboard.cli.common import Server, open_local_site


def create_invitation(
    uses: Annotated[int, typer.Option(help="The number of accounts it can create.")] = 1,
    days: Annotated[int, typer.Option(help="The number of days until it expires.")] = 7,
    note: Annotated[str, typer.Option(help="A note for admins, such as the recipient.")] = "",
    server: Server = None,
) -> None:
    """Create an invitation to sign up. The last line printed is its link."""
    options = {"uses": uses, "days": days, "note": note}
    if server:
        from motionboard.client.api import Client

        created = Client(server).call("POST", "/invitations", json=options)
        invitation_id, link = created["id"], created["link"]
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import invitations
            from motionboard.store.validation import parse_model

            invitation, path = invitations.create_invitation(
                site, parse_model(invitations.Terms, options), actor=None
            )
            invitation_id, link = invitation.id, site.settings.build_url(path)
    print_link(f"Invitation {invitation_id}, for {uses}", link)


def list_invitations(server: Server = None) -> None:
    """List the invitations that have not expired."""
    if server:
        from motionboard.client.api import Client

        records = Client(server).call("GET", "/invitations")
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import invitations

            records = map(vars, invitations.list_invitations(site))
    for record in records:
        expiry = str(record["expires_at"])[:16].replace("T", " ")
        used = f"{record['used']} of {record['uses']} used"
        print(f"{record['id']}  {used}  until {expiry} UTC  {record['note']}")


def revoke_invitation(
    number: Annotated[int, typer.Argument(metavar="ID")], server: Server = None
) -> None:
    """Revoke an invitation. Accounts created with it are not affected."""
    if server:
        from motionboard.client.api import Client

        Client(server).call("DELETE", f"/invitations/{number}")
    else:
        with open_local_site() as site:
            from motionboard.store.accounts import invitations

            invitations.revoke_invitation(site, number, actor=None)
    print(f"Revoked invitation {number}.")


def print_link(purpose: str, link: str) -> None:
    hint = ". Put the site's address before it, or set MOTIONBOARD_PUBLIC_URL"
    print(f"{purpose}{hint if link.startswith('/') else ''}:\n{link}")
