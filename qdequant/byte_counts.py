"""Sizes in bytes, as people write and read them."""

import re


def parse_size(text: str) -> int:
    """The bytes in a text such as "4096", "4.2GB" or "11GiB". A KB is 1,000 bytes, and a KiB 1,024."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([KMGT])(I?)B|B?)", text.upper())):
        raise ValueError(f"a size must be a number with a unit such as MB, GB or GiB, found {text!r:.80}")
    unit: int = (1024 if match[3] else 1000) ** (1 + "KMGT".index(match[2])) if match[2] else 1
    return round(float(match[1]) * unit)


def gigabytes(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.2f} GB"
