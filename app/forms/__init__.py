"""Behaviour that all HTML forms share: one execution per post, refilling and confirmation."""
