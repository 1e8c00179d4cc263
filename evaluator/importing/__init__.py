"""The steps that every dataset importer shares."""
