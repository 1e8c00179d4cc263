"""One role's requests: those that Schemathesis generates, then each edge value in each field."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple
from urllib.parse import quote

import requests
import schemathesis
from schemathesis import Case, HookContext, Response
from schemathesis.engine import events, from_schema
from schemathesis.hooks import GLOBAL_HOOK_DISPATCHER

from benchmarks.api_fuzz import edge_values
from benchmarks.api_fuzz.environment import FuzzEnvironment

_MAX_WAIT_S = 0.01
_REQUEST_TIMEOUT_S = 120
# This stays below the rate limit on wrong passwords.
_REQUESTS_PER_RESET = 10
_MAX_KEY_PATHS = 40


@dataclass
class FuzzResults:
    statuses: Counter[int] = field(default_factory=Counter)
    tried: set[str] = field(default_factory=set)
    succeeded: set[str] = field(default_factory=set)
    """The operations with at least one successful request."""
    errors: dict[str, str] = field(default_factory=dict)
    """The first error of each operation."""


class _RequestTemplate(NamedTuple):
    """A request to vary, with the success level that `_record_response` returned for it."""

    success_level: int
    case: Case[Any]
    parts: dict[str, Any]


class FuzzRun:
    def __init__(
        self, environment: FuzzEnvironment, role: str, seed: int, results: FuzzResults
    ) -> None:
        self._environment, self._role, self._seed, self._results = environment, role, seed, results
        self._random = Random(f"{seed} {role}")
        self._templates: dict[str, dict[edge_values.KeyPath, _RequestTemplate]] = {}
        self._valid_values: dict[str, list[Any]] = {}
        self._operation, self._call_count = "", 0

    def send_generated_requests(
        self, schema: dict[str, Any], examples: int, *, invalid: bool
    ) -> None:
        """Send generated requests, including ones that violate `schema` if `invalid` is set."""
        # Values learnt from responses would include the run's own accounts and tokens.
        no_response_data = {"extra-data-sources": {"responses": False}}
        options = {
            "base-url": self._environment.installation.url,
            "headers": self._environment.headers[self._role],
            "seed": self._seed,
            "max-redirects": 0,
            "request-timeout": _REQUEST_TIMEOUT_S,
            "suppress-health-check": ["all"],
            "cache": {"enabled": False},
            "auth": {"auto-signup": False},
            # `_record_response` records every 5xx; a check would stop at the first one.
            "checks": {"enabled": False},
            "generation": {
                "max-examples": max(examples, 1),
                "database": "none",
                "with-security-parameters": False,
                "mode": "all" if invalid else "positive",
            },
            "phases": {
                "examples": {"enabled": False},
                "coverage": no_response_data,
                "fuzzing": no_response_data
                | {"enabled": examples > 0, "error-feedback": {"enabled": False}},
                "stateful": {"enabled": False},
            },
        }
        loaded = schemathesis.openapi.from_dict(
            schema, config=schemathesis.Config.from_dict(options)
        )
        GLOBAL_HOOK_DISPATCHER.register_hook_with_name(self._insert_valid_values, "before_call")
        GLOBAL_HOOK_DISPATCHER.register_hook_with_name(self._record_template, "after_call")
        try:
            for event in from_schema(loaded).execute():
                if isinstance(event, events.NonFatalError):
                    self._record_error(event.label, ascii(event.value))
                elif isinstance(event, events.FatalError):
                    raise event.exception
        finally:
            GLOBAL_HOOK_DISPATCHER.unregister_all()

    def send_edge_values(self, values: Sequence[Any]) -> None:
        """Put each of `values` into each field, in the most successful request that has it."""
        with requests.Session() as session:
            for templates in self._templates.values():
                for key_path, template in templates.items():
                    for value in values if template.success_level else ():
                        self._send_variant(session, template, key_path, value)

    def _send_variant(
        self,
        session: requests.Session,
        template: _RequestTemplate,
        key_path: edge_values.KeyPath,
        value: Any,
    ) -> None:
        operation, media_type = template.case.operation, template.case.media_type
        if key_path[0] != "body" or media_type != "application/json":
            value = str(value).encode(errors="surrogatepass")
            value = (
                quote(value, safe="")
                if key_path[0] == "path_parameters"
                else value.decode(errors="replace")
            )
        self._reset_if_due(template.case)
        path = template.parts["path_parameters"]
        # The object that the template refers to may have been deleted since.
        path = path | {
            k: v[0] for k, v in self._valid_values.items() if k in path and path[k] not in v
        }
        parts = edge_values.replace_at_path(
            template.parts | {"path_parameters": path}, key_path, value
        )
        case = operation.Case(**parts, media_type=media_type)
        session.cookies.clear()
        try:
            headers = self._environment.headers[self._role]
            self._record_response(
                case,
                case.call(
                    session=session,
                    headers=headers,
                    allow_redirects=False,
                    timeout=_REQUEST_TIMEOUT_S,
                ),
            )
        except requests.RequestException as error:
            self._record_error(operation.label, f"{key_path}: {error!a}")

    def _reset_if_due(self, case: Case[Any]) -> None:
        if case.operation.label != self._operation or self._call_count == _REQUESTS_PER_RESET:
            self._operation, self._call_count = case.operation.label, 0
            self._valid_values = self._environment.reset_state(self._role, self._operation)
        self._call_count += 1

    def _insert_valid_values(
        self, context: HookContext, case: Case[Any], kwargs: dict[str, Any]
    ) -> None:
        self._reset_if_due(case)
        # An operation may get only one generated case, which must then have valid values.
        is_first = (label := case.operation.label) not in self._results.succeeded and (
            label not in self._results.tried or self._random.random() < 0.8
        )
        # With an unknown path, the server never validates the rest of the request.
        for fields, probability in (case.path_parameters, 0.9), (case.query, 0.5), (case.body, 0.5):
            if isinstance(fields, dict) and (is_first or self._random.random() < probability):
                for name in sorted(fields.keys() & self._valid_values.keys()):
                    candidates, is_list = (
                        self._valid_values[name],
                        name == "id" and isinstance(fields[name], list),
                    )
                    start = 0 if is_first else self._random.randrange(len(candidates))
                    fields[name] = (
                        candidates[start : start + 2] if is_list else deepcopy(candidates[start])
                    )
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if _MAX_WAIT_S < float(case.query["wait"]) <= 60:
                case.query["wait"] = _MAX_WAIT_S

    def _record_template(self, context: HookContext, case: Case[Any], response: Response) -> None:
        success_level = self._record_response(case, response)
        parts: dict[str, Any] = {
            "path_parameters": dict(case.path_parameters),
            "query": dict(case.query),
        }
        parts |= {"body": case.body} if case.media_type else {}
        templates = self._templates.setdefault(case.operation.label, {})
        declared = {parameter.name for parameter in case.operation.query}
        for key_path in edge_values.list_key_paths(parts):
            is_field = len(key_path) > 1 and (key_path[0] != "query" or key_path[1] in declared)
            is_better = (
                success_level > templates[key_path].success_level
                if key_path in templates
                else len(templates) < _MAX_KEY_PATHS
            )
            if success_level and is_field and is_better and str(key_path[-1]).isascii():
                templates[key_path] = _RequestTemplate(success_level, case, deepcopy(parts))

    def _record_response(self, case: Case[Any], response: Response) -> int:
        """Return 2 for a success, 1 for a client error, and 0 if this role is never authorized."""
        label, status, request = case.operation.label, response.status_code, response.request
        self._results.statuses[status] += 1
        self._results.tried.add(label)
        if status >= 500:
            self._record_error(
                label, f"{status} at {request.method} {request.url:.300} {request.body!a}"
            )
        is_login_redirect = response.headers.get("location", [""])[0].startswith("/login")
        is_forbidden = (
            status in (401, 403)
            and self._role != "admin"
            and "security" in case.operation.definition.raw
        )
        if is_login_redirect or is_forbidden or not label.startswith(f"{request.method} "):
            return 0
        if status < 400:
            self._results.succeeded.add(label)
        return 1 + (status < 400)

    def _record_error(self, label: str, message: str) -> None:
        self._results.errors.setdefault(label, f"for the {self._role}, {message}")
