"""The `rules` command, for a benchmark's deadlines, quotas and other rules."""

from typing import Annotated, Any

import typer

from motionboard.cli.common import BenchmarkName, Server, open_local_site
from motionboard.reporting.levels import RequiredLevel

Time = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Such as '2030-06-01 23:59 AoE', or `now`, or `none`."),
]
Limit = Annotated[str | None, typer.Option(metavar="N|none", help="Per account or team.")]
ResourceLimit = Annotated[
    str | None, typer.Option(metavar="N|none", help="A limit of models; `none` for the default.")
]


def manage_rules(
    benchmark: BenchmarkName,
    opens_at: Time = None,
    closes_at: Time = None,
    accepts_late_entries: Annotated[
        bool | None,
        typer.Option("--late-entries/--no-late-entries", help="Accept entries after the close."),
    ] = None,
    scores_per_day: Limit = None,
    scores_in_total: Limit = None,
    required_level: Annotated[
        RequiredLevel | None, typer.Option(help="The lowest level that is accepted and ranked.")
    ] = None,
    verified_only: Annotated[
        bool | None,
        typer.Option("--verified-only/--any-entries", help="Exclude or admit prediction files."),
    ] = None,
    inputs_hidden: Annotated[
        bool | None,
        typer.Option("--hide-inputs/--serve-inputs", help="Hide the test inputs from non-admins."),
    ] = None,
    final_entries: Annotated[
        int | None, typer.Option(metavar="N", help="Entries per participant in the final ranking.")
    ] = None,
    team_size: Annotated[int | None, typer.Option(metavar="N", help="1 disables teams.")] = None,
    seconds_per_window: ResourceLimit = None,
    memory_mb: ResourceLimit = None,
    device_memory_mb: ResourceLimit = None,
    thread_count: ResourceLimit = None,
    disk_mb: ResourceLimit = None,
    log_kb: ResourceLimit = None,
    training_minutes: ResourceLimit = None,
    training_budget_minutes: ResourceLimit = None,
    server: Server = None,
) -> None:
    """Update the specified rules of a benchmark, and print all its rules."""
    options = {
        "opens_at": opens_at,
        "closes_at": closes_at,
        "accepts_late_entries": accepts_late_entries,
        "scores_per_day": scores_per_day,
        "scores_in_total": scores_in_total,
        "required_level": required_level,
        "verified_only": verified_only,
        "inputs_hidden": inputs_hidden,
        "final_entries": final_entries,
        "team_size": team_size,
        "seconds_per_window": seconds_per_window,
        "memory_mb": memory_mb,
        "device_memory_mb": device_memory_mb,
        "thread_count": thread_count,
        "disk_mb": disk_mb,
        "log_kb": log_kb,
        "training_minutes": training_minutes,
        "training_budget_minutes": training_budget_minutes,
    }
    changes = {
        name: None if value == "none" else value
        for name, value in options.items()
        if value is not None
    }
    if server:
        from motionboard.client.api import Client, quote_path_segment

        path = f"/benchmarks/{quote_path_segment(benchmark)}/rules"
        rules = Client(server).call("PATCH" if changes else "GET", path, json=changes or None)
    else:
        rules = _update_rules_locally(benchmark, changes)
    for name, value in rules.items():
        print(f"{name:<25}{str(value).lower() if value in (None, True, False) else value}")


def _update_rules_locally(name: str, changes: dict[str, Any]) -> dict[str, Any]:
    with open_local_site() as site:
        from motionboard.store.boards.service import load_benchmark
        from motionboard.store.challenges.rules import RuleChanges, get_rules, update_rules
        from motionboard.store.validation import parse_model

        benchmark = load_benchmark(site, name)
        update_rules(site, benchmark, parse_model(RuleChanges, changes), actor=None)
        return get_rules(site, benchmark).model_dump(mode="json")
