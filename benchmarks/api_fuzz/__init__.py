"""Run Schemathesis on the REST API and the pages of a real site. No response may be a 5xx."""
