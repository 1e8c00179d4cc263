"""An OpenID Connect client for the authorization code flow with PKCE.

A login's state, nonce and verifier are derived from one secret in a cookie. Any web process can
therefore complete the login, but only in the browser that started it.
"""

import asyncio
import base64
import hashlib
import hmac
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx2
from joserfc import jws, jwt
from joserfc.errors import JoseError
from joserfc.jwk import JWKRegistry, KeySet

from motionboard.evaluator.errors import MotionboardError
from motionboard.store.settings import Settings
from motionboard.store.urls import is_secure_url
from motionboard.store.validation import replace_unprintable

CALLBACK_PATH = "/login/oidc/callback"

# Excludes `none` and the symmetric algorithms.
_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_ALGORITHMS += ["EdDSA", "Ed25519"]
_ENDPOINTS = "authorization_endpoint", "token_endpoint", "jwks_uri"
_TIMEOUT_S = 15
_CLOCK_SKEW_S = 120
# joserfc allows 512 bytes, which a certificate chain in `x5c` exceeds.
_MAX_TOKEN_HEADER_BYTES = 32 * 1024

_log = logging.getLogger(__name__)

Json = dict[str, Any]


class ProviderError(MotionboardError):
    """The provider is unreachable, or its response is invalid."""


@dataclass(frozen=True)
class OidcIdentity:
    issuer: str
    subject: str
    name: str


def is_valid_state(secret: str, state: str) -> bool:
    return bool(secret) and hmac.compare_digest(
        _derive_secret(secret, "state").encode(), state.encode()
    )


async def build_authorization_url(settings: Settings, secret: str) -> str:
    request = {
        "response_type": "code",
        "scope": "openid profile",
        "client_id": settings.oidc_client_id,
        "redirect_uri": settings.build_url(CALLBACK_PATH),
        "state": _derive_secret(secret, "state"),
        "nonce": _derive_secret(secret, "nonce"),
        "code_challenge": _compute_sha256(_derive_secret(secret, "verifier")),
        "code_challenge_method": "S256",
    }
    async with _open_provider_client(settings) as http:
        provider = await _discover_provider(http, settings)
        return str(httpx2.URL(provider["authorization_endpoint"]).copy_merge_params(request))


async def fetch_identity(settings: Settings, secret: str, code: str) -> OidcIdentity:
    async with _open_provider_client(settings) as http:
        provider = await _discover_provider(http, settings)
        token_response = await _redeem_code(http, settings, provider, secret, code)
        keys = _parse_json(await http.get(provider["jwks_uri"]), "its keys")
        claims = _verify_id_token(
            settings, provider["issuer"], token_response.get("id_token"), keys, secret
        )
    name = claims.get("preferred_username") or claims.get("name") or ""
    return OidcIdentity(
        str(settings.oidc_issuer), claims["sub"], replace_unprintable(str(name))[:100]
    )


@asynccontextmanager
async def _open_provider_client(settings: Settings) -> AsyncIterator[httpx2.AsyncClient]:
    """Yield an async client, so that an unresponsive provider blocks no worker thread."""
    try:
        async with asyncio.timeout(_TIMEOUT_S), httpx2.AsyncClient(timeout=None) as http:
            yield http
    except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError, ProviderError) as error:
        cause = str(error) if isinstance(error, ProviderError) else "it cannot be reached"
        _log.warning("The OpenID provider failed: %r", error)
        raise ProviderError(
            f"Logging in with {settings.oidc_name} failed: {cause}. Try again. If the error "
            "persists, tell this site's admins."
        ) from None


async def _discover_provider(http: httpx2.AsyncClient, settings: Settings) -> Json:
    issuer = settings.oidc_issuer
    response = await http.get(f"{issuer}/.well-known/openid-configuration")
    provider = _parse_json(response, "its configuration")
    if provider.get("issuer") not in (issuer, f"{issuer}/"):
        raise ProviderError("its issuer differs from MOTIONBOARD_OIDC_ISSUER")
    for name in _ENDPOINTS:
        if not (isinstance(provider.get(name), str) and is_secure_url(provider[name])):
            raise ProviderError(f"its configuration has no {name} with HTTPS")
    return provider


async def _redeem_code(
    http: httpx2.AsyncClient, settings: Settings, provider: Json, secret: str, code: str
) -> Json:
    form = {
        "grant_type": "authorization_code",
        "code": code,
        "redirect_uri": settings.build_url(CALLBACK_PATH),
        "code_verifier": _derive_secret(secret, "verifier"),
    }
    client_id, headers = str(settings.oidc_client_id), {}
    client_secret = settings.oidc_client_secret and settings.oidc_client_secret.get_secret_value()
    methods = str(provider.get("token_endpoint_auth_methods_supported") or "client_secret_basic")
    if client_secret and "client_secret_basic" in methods:
        credentials = f"{quote(client_id, safe='')}:{quote(client_secret, safe='')}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    else:
        form["client_id"] = client_id
        if client_secret:
            form["client_secret"] = client_secret
    response = await http.post(provider["token_endpoint"], data=form, headers=headers)
    if response.is_client_error and "invalid_client" in response.text:
        raise ProviderError("it does not accept this site's client id and secret")
    return _parse_json(response, "an ID token")


def _verify_id_token(settings: Settings, issuer: str, token: Any, keys: Any, secret: str) -> Json:
    client_id = str(settings.oidc_client_id)
    expected = jwt.JWTClaimsRegistry(
        leeway=_CLOCK_SKEW_S,
        iss={"essential": True, "value": issuer},
        aud={"essential": True, "value": client_id},
        azp={"value": client_id},
        nonce={"essential": True, "value": _derive_secret(secret, "nonce")},
        sub={"essential": True},
        exp={"essential": True},
        iat={"essential": True},
    )
    # Providers add non-standard header parameters.
    registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
    registry.max_header_length = _MAX_TOKEN_HEADER_BYTES
    try:
        claims = jwt.decode(token, _import_signing_keys(keys), registry=registry).claims
        expected.validate(claims)
    except JoseError as error:
        claim = f" {error.claim}" if hasattr(error, "claim") else ""
        raise ProviderError(f"its ID token is not valid ({error.error}{claim})") from None
    except ValueError, TypeError, KeyError, AttributeError:
        raise ProviderError("its ID token or its keys cannot be read") from None
    if len(claims["sub"]) > 255 or not claims["sub"].isprintable():
        raise ProviderError("its ID token is not valid (invalid_claim sub)")
    return claims


def _import_signing_keys(jwks: Json) -> KeySet:
    """Skip keys that are for encryption, unsupported or malformed, as RFC 7517 section 5 asks."""
    keys = []
    for jwk in jwks["keys"]:
        with suppress(JoseError, ValueError, TypeError, KeyError, AttributeError):
            if jwk.get("use", "sig") == "sig":
                keys.append(JWKRegistry.import_key(jwk))
    if not keys:
        raise ProviderError("it publishes no signing key of a supported type")
    return KeySet(keys)


def _parse_json(response: httpx2.Response, subject: str) -> Json:
    if not response.is_success:
        raise ProviderError(f"it returned HTTP {response.status_code} when asked for {subject}")
    try:
        content = response.json()
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise ProviderError(f"it sent no JSON object when asked for {subject}")
    return content


def _derive_secret(secret: str, purpose: str) -> str:
    return _compute_sha256(f"{purpose} {secret}")


def _compute_sha256(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
