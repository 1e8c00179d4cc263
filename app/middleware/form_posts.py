"""Runs each posted form once, and returns a rejected form on its own page, filled in."""

import asyncio
import base64
import hashlib
import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlencode

from cryptography.fernet import Fernet, InvalidToken
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motionboard.app.dependencies import LOGIN_COOKIE
from motionboard.app.forms import posts
from motionboard.app.forms.posts import FormError, FormPost
from motionboard.app.forms.refill import refill_page
from motionboard.app.templating import render_page
from motionboard.store import form_receipts
from motionboard.store.site import Site

_REPLAY_TTL_S = 60
_PENDING_TIMEOUT_S = 60
_POLL_INTERVAL_S = 0.1
# Repeating it is harmless, and a replayed response could contain a revoked session.
_REPEATABLE_PATH = "/login"
_REPEATED_MESSAGE = "This form has already been sent, so nothing was repeated."
_CANCELLED_MESSAGE = "Your changes have not been saved."


@dataclass
class _BufferedResponse:
    status: int = 500
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    body: bytes = b""

    @property
    def is_html(self) -> bool:
        return MutableHeaders(raw=self.headers).get("content-type", "").startswith("text/html")

    async def receive_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], list(message["headers"])
        elif self.is_html or self.status != 200:
            self.body += message.get("body", b"")

    async def send_to(self, send: Send) -> None:
        MutableHeaders(raw=self.headers)["content-length"] = str(len(self.body))
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        await send({"type": "http.response.body", "body": self.body})

    def encrypt(self, cipher: Fernet) -> str:
        headers = [[part.decode("latin-1") for part in header] for header in self.headers]
        document = json.dumps([self.status, headers, self.body.decode("latin-1")])
        return cipher.encrypt(document.encode()).decode()

    @classmethod
    def decrypt(cls, cipher: Fernet, token: str) -> _BufferedResponse:
        status, headers, body = json.loads(cipher.decrypt(token, ttl=_REPLAY_TTL_S))
        pairs = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        MutableHeaders(raw=pairs)["cache-control"] = "no-store"
        return cls(status, pairs, body.encode("latin-1"))


class FormPosts:
    def __init__(self, app: ASGIApp, site: Site) -> None:
        self._app = app
        self._site = site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_form_post(scope):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        body = await request.body()
        if not (post := _parse_post(request, body)):
            await self._app(scope, _prepend_body(body, receive), send)
            return
        request.state.form_post = post
        # Routing modifies the scope.
        page_scope = dict(scope)
        if post.is_cancelled:
            page = await self._render_form_page(page_scope, receive, post)
            if page.status == 200 and page.is_html:
                notice = FormError(_CANCELLED_MESSAGE)
                page.body = refill_page(page.body.decode(), post, notice).encode()
            await page.send_to(send)
            return
        if not (response := await self._run_once(request, body, post, send)):
            return
        if post.error:
            if not post.is_page_rendered:
                page = await self._render_form_page(page_scope, receive, post)
                if page.status == 200 and page.is_html:
                    response.body, post.is_page_rendered = page.body, True
            if post.is_page_rendered:
                response.body = refill_page(response.body.decode(), post, post.error).encode()
        await response.send_to(send)

    async def _run_once(
        self, request: Request, body: bytes, post: FormPost, send: Send
    ) -> _BufferedResponse | None:
        """Run the route unless it has run for `body`. Return the response if it is still unsent."""
        identity = post.action.encode() + b"\n" + body
        digest, cipher = hashlib.sha256(identity).hexdigest(), _derive_cipher(request, identity)
        has_receipt = request.scope["path"] != _REPEATABLE_PATH
        if has_receipt and (token := await self._claim_or_wait(digest)) is not None:
            with suppress(InvalidToken):
                return _BufferedResponse.decrypt(cipher, token)
            post.error = FormError(_REPEATED_MESSAGE)
            return _render_repeated_page(request)
        response, is_sent = _BufferedResponse(), False

        # A successful response is sent before the route's background tasks run.
        async def send_if_successful(message: Message) -> None:
            nonlocal is_sent
            await response.receive_message(message)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            if is_complete and response.status < 400 and not post.is_interrupted:
                is_sent = True
                if has_receipt:
                    token = response.encrypt(cipher)
                    await run_in_threadpool(form_receipts.store_response, self._site, digest, token)
                await response.send_to(send)

        receive = _prepend_body(urlencode(post.fields).encode(), request.receive)
        try:
            await self._app(request.scope, receive, send_if_successful)
        finally:
            if has_receipt and not is_sent:
                await run_in_threadpool(form_receipts.delete_receipt, self._site, digest)
        return None if is_sent else response

    async def _claim_or_wait(self, digest: str) -> str | None:
        """Return None after claiming `digest`, or else its stored response, empty on timeout."""
        deadline = time.monotonic() + _PENDING_TIMEOUT_S
        while True:
            token = await run_in_threadpool(form_receipts.claim_receipt, self._site, digest)
            if token != "" or time.monotonic() > deadline:
                return token
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _render_form_page(
        self, scope: Scope, receive: Receive, post: FormPost
    ) -> _BufferedResponse:
        path, _, query = post.page.partition("?")
        target = {"path": unquote(path), "raw_path": path.encode(), "query_string": query.encode()}
        page = _BufferedResponse()
        await self._app({**scope, **target, "method": "GET"}, receive, page.receive_message)
        return page


def _is_form_post(scope: Scope) -> bool:
    if scope.get("method") != "POST" or scope["path"].startswith("/api/"):
        return False
    content_type = Request(scope).headers.get("content-type", "")
    return content_type.startswith("application/x-www-form-urlencoded")


def _parse_post(request: Request, body: bytes) -> FormPost | None:
    # Browsers send each line break as CR LF, but count it as one character for `maxlength`.
    text = body.decode(errors="replace").replace("%0D%0A", "%0A")
    pairs = parse_qsl(text, keep_blank_values=True)
    values = dict(pairs)
    if not values.get(posts.KEY_FIELD):
        return None
    page = values.get(posts.PAGE_FIELD, "")
    reserved_names = posts.KEY_FIELD, posts.PAGE_FIELD, posts.CONFIRMED_FIELD, posts.CANCELLED_FIELD
    return FormPost(
        action=posts.get_local_url(request),
        page=page if posts.is_local_url(page) and not page.startswith("/api/") else "/",
        fields=[(name, value) for name, value in pairs if name not in reserved_names],
        confirmed_questions=[value for name, value in pairs if name == posts.CONFIRMED_FIELD],
        is_cancelled=posts.CANCELLED_FIELD in values,
    )


def _derive_cipher(request: Request, identity: bytes) -> Fernet:
    """Return a cipher that needs the form's key and the session, since responses hold secrets."""
    session = request.cookies.get(LOGIN_COOKIE, "").encode()
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(identity + b"\n" + session).digest()))


def _render_repeated_page(request: Request) -> _BufferedResponse:
    page: Response = render_page(
        request, "error.html", 409, title="Already sent", message=_REPEATED_MESSAGE
    )
    return _BufferedResponse(page.status_code, page.raw_headers, bytes(page.body))


def _prepend_body(body: bytes, receive: Receive) -> Receive:
    pending: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_message() -> Message:
        return pending.pop() if pending else await receive()

    return receive_message
