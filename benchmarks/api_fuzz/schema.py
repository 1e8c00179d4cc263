"""The pages' OpenAPI schema, which the site does not publish."""

from typing import Any

from fastapi.openapi.utils import get_openapi

from motionboard.app import pages
from motionboard.models.settings import SETTINGS
from motionboard.store.challenges.rules import RuleChanges
from motionboard.store.validation import Edits

# These pages read their own forms, so FastAPI cannot describe them.
_EDITED_FIELDS = {
    "/admin/benchmarks/{name}": [
        *RuleChanges.model_fields,
        *("title", "description", "motion", "futures", "licence"),
    ],
    "/submissions/{id}": [*Edits.model_fields],
}
_FIELDS = {
    **{
        path: [*names, *(f"original.{name}" for name in names)]
        for path, names in _EDITED_FIELDS.items()
    },
    "/admin/training": ["benchmark", "model", "seeds", *SETTINGS],
}


def merge_page_schema(rest_schema: dict[str, Any]) -> dict[str, Any]:
    routers = [included.original_router for included in pages.router.routes]  # type: ignore[attr-defined]
    schema = get_openapi(
        title="", version="", routes=[r for included in routers for r in included.routes]
    )
    paths = schema["paths"]
    for path, names in _FIELDS.items():
        form = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        content = {"application/x-www-form-urlencoded": {"schema": form}}
        paths[path]["post"]["requestBody"] = {"required": True, "content": content}
    upload = rest_schema["paths"]["/api/v1/benchmarks/{name}/submissions"]["post"]
    paths["/benchmarks/{name}/submit"]["post"]["requestBody"] = upload["requestBody"]
    components = schema["components"]["schemas"] | rest_schema["components"]["schemas"]
    return rest_schema | {
        "paths": rest_schema["paths"] | paths,
        "components": rest_schema["components"] | {"schemas": components},
    }
