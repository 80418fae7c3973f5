# MOVED: goes once the last untyped record has
from typing import Any

Fields = dict[str, Any]


def known(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
