"""The web process: REST routes, pages and static files."""
