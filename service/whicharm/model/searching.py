"""The text in which `q` is looked for. It is folded here, since each database treats case its own way."""

import unicodedata

from whicharm.model.definition import Definition


def folded(text: str) -> str:
    """Returns text in one letter case and Unicode form, on one line, with single spaces."""
    caseless = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(caseless.replace("i\u0307", "i").split())  # a Turkish İ leaves its dot behind


def search_text(definition: Definition) -> str:
    """Returns the name, description and tags, each on its own line, so that no match spans two of them."""
    return "\n".join(map(folded, (definition.name, definition.description, *definition.tags)))
