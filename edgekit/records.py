"""The base class of the records that a bundle stores as JSON, and their range-constrained number types."""

from typing import Annotated

from msgspec import Meta, Struct

Fraction = Annotated[float, Meta(ge=0, le=1)]
Score = Annotated[float, Meta(ge=-1, le=1)]


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable struct. Decoding rejects unknown fields, such as a misspelt name."""
