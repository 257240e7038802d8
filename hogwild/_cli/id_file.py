"""A file of ids, as a person or a spreadsheet saves one."""

import re
from pathlib import Path

import numpy as np

from hogwild.protocol.lookups import signed

# Its digits may be in groups of three, and may be followed by a fraction of zeros.
_ID = re.compile(r"(?P<sign>[-+]?)(?P<digits>[0-9]{1,3}(?:[ ,'_\u00a0\u202f][0-9]{3})+|[0-9]+)(?:\.0{0,2})?")
_SCIENTIFIC = re.compile(r"[-+]?[0-9.,]+e\+?[0-9]+", re.IGNORECASE)
_AROUND = " \t\u00a0\ufeff,;\"'="  # spaces, quotes, empty cells, and what marks a cell as text


def read_ids(path: Path) -> np.ndarray:
    """Distinct, and in order. Lines with no digit are passed over before the first id, as titles."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that, or from a spreadsheet as CSV UTF-8") from None
    ids: list[int] = []
    for number, line in enumerate(text.splitlines(), 1):
        cell = line.strip(_AROUND).replace("\u2212", "-")
        if not cell or cell.startswith("#") or not (ids or re.search("[0-9]", cell)):
            continue
        where = f"line {number} of {path} has {cell!r:.80}"
        if _SCIENTIFIC.fullmatch(cell):
            raise ValueError(f"{where}, which has lost digits. In a spreadsheet, keep the ids in a column of text")
        # Without quotes, a comma or a space could as well lie between two ids.
        if not (found := _ID.fullmatch(cell)) or (re.search("[, ]", cell) and '"' not in line):
            raise ValueError(f"{where}. Give one whole number on each line, with no separators")
        try:
            ids.append(signed(int(found["sign"] + re.sub("[^0-9]", "", found["digits"]))))
        except ValueError:
            raise ValueError(f"{where}, which does not fit in 64 bits") from None
    if not ids:
        raise ValueError(f"{path} has no ids. Give one whole number on each line; for text, that of hogwild.hash_ids")
    return np.unique(np.array(ids, np.int64))
