"""Imports of datasets that admins start from the pages or over REST."""
