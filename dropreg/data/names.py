"""What a column's name says about whether it identifies rows."""

import re

_ID = re.compile(
    r"(?i:(?<![a-z0-9])([ife]?id|ids|identifier|uuid|mrn)(?![a-z0-9]))|[a-z](ID|Id)$"
    r"|(?i:^(patient|subject|subj|participant|sample|person|individual|donor|animal)"
    r"[ _.]*(id|no\.?|nr|num|number|code|name|#)?$)"
)
_SERIAL = re.compile(
    r"(?<![a-z])(no|nr|num|number|code|key|index|idx|row|serial|record|case|sample|subject|patient"
    r"|accession|barcode|unnamed)(?![a-z])|#|(case|record)id|^$",
    re.IGNORECASE,
)


def named_as_id(name: str) -> bool:
    return bool(_ID.search(name))


def named_as_serial(name: str) -> bool:
    """These words also name counts and measures, so the values must bear them out."""
    return bool(_SERIAL.search(name))


def named_as_person(name: str) -> bool:
    return named_as_id(name) and bool(
        re.search("patient|subj|particip|person|individ|donor", name, re.I)
    )
