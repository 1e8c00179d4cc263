"""Documents typed dictionaries in the REST schema without importing Pydantic."""


def describe_fields_by_docstrings(*typed_dicts: type) -> None:
    """Make Pydantic take the description of each field of `typed_dicts` from its docstring."""
    for typed_dict in typed_dicts:
        typed_dict.__pydantic_config__ = {"use_attribute_docstrings": True}  # type: ignore[attr-defined]
