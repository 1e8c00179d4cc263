"""`python -m benchmarks.api_fuzz` fails on a 5xx response or a traceback in the site's log."""

import gc
import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.api_fuzz import edge_values
from benchmarks.api_fuzz.environment import ROLES, start_environment
from benchmarks.api_fuzz.run import FuzzResults, FuzzRun
from benchmarks.api_fuzz.schema import merge_page_schema
from benchmarks.measure import print_result


def main(
    examples: Annotated[int, typer.Option(help="Random cases per operation and role.")] = 30,
    seed: int = 0,
    role: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(ROLES)}.")] = None,
    only: Annotated[str, typer.Option(help="Test only paths that match this regex.")] = "",
    quick: Annotated[
        bool, typer.Option(help="Send only valid boundary values and three edge values.")
    ] = False,
    embedded: Annotated[
        bool, typer.Option(help="Use SQLite instead of Postgres and Redis.")
    ] = False,
) -> None:
    """Fuzz every REST operation and every page as a visitor, a user and an admin."""
    if unknown := set(role or ()) - set(ROLES):
        raise typer.BadParameter(f"Unknown role {unknown.pop()}; expected one of {ROLES}.")
    os.environ["no_proxy"] = "127.0.0.1"
    # With the default threshold, generating cases spends much of its time in garbage collection.
    gc.set_threshold(50_000)
    results = FuzzResults()
    with (
        TemporaryDirectory() as directory,
        start_environment(Path(directory), embedded=embedded) as environment,
    ):
        schema = merge_page_schema(environment.call_api("visitor", "GET", "/openapi.json"))
        schema["paths"] = {path: v for path, v in schema["paths"].items() if re.search(only, path)}
        for role_name in role or ROLES:
            before = results.statuses.total()
            run = FuzzRun(environment, role_name, seed, results)
            run.send_generated_requests(schema, 0 if quick else examples, invalid=not quick)
            generated_count = results.statuses.total() - before
            run.send_edge_values(edge_values.WORST_VALUES if quick else edge_values.ALL_VALUES)
            edge_count = results.statuses.total() - before - generated_count
            print_result(
                f"Requests as the {role_name}",
                f"{generated_count:,} generated, {edge_count:,} varied",
            )
        for role_name in ROLES[1:]:
            # This raises if the run has revoked its own token, which would have reduced coverage.
            environment.call_api(role_name, "GET", "/me")
        log = environment.installation.log_path.read_text()
    operations = {
        f"{method.upper()} {p}" for p, methods in schema["paths"].items() for method in methods
    }
    for untried in operations - results.tried:
        results.errors.setdefault(untried, "no request got a response")
    print_result("Statuses", ", ".join(f"{s}: {n:,}" for s, n in sorted(results.statuses.items())))
    print_result(
        "Operations with a successful request", f"{len(results.succeeded)} of {len(operations)}"
    )
    print(
        *(f"    never succeeded: {label}\n" for label in sorted(operations - results.succeeded)),
        sep="",
        end="",
    )

    tracebacks = re.findall(r"(?s)Traceback \(most.*?\n(?: [^\n]*\n)*([^\n]*)", log)
    print_result(
        "Errors",
        f"{len(results.errors)}, and {len(tracebacks)} tracebacks",
        target_met=not (results.errors or tracebacks),
    )
    for line in (
        *(f"{label}: {error}" for label, error in results.errors.items()),
        *sorted(set(tracebacks)),
    ):
        print(f"    {line:.800}")
    sys.exit(1 if results.errors or tracebacks else 0)


typer.run(main)
