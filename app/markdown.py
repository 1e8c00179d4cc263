"""Renders an admin's Markdown as HTML that runs no script and loads nothing."""

import re
from functools import lru_cache
from typing import override

from markdown_it import MarkdownIt
from markupsafe import Markup

# A path must not start with two slashes, which would name another host.
_SAFE_LINK = re.compile(r"https?://|mailto:|#|/(?!/)", re.IGNORECASE)


class _Parser(MarkdownIt):
    @override
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


_parser = _Parser("js-default", {"html": False}).disable("image")


@lru_cache(maxsize=64)
def render_markdown(text: str) -> Markup:
    """Return `text` as HTML. Raw HTML stays text, and an image becomes a link."""
    tokens = _parser.parse(text)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            # The page has its own `h1`.
            token.tag = f"h{max(2, int(token.tag[1]))}"
        # Column alignment is an inline style, which the content security policy blocks.
        token.attrs.pop("style", None)
        for child in token.children or ():
            if child.type == "link_open":
                child.attrSet("rel", "nofollow noopener")
    return Markup(_parser.renderer.render(tokens, _parser.options, {}))
