"""Challenge rules, teams, quotas and authorization."""
