"""What the front and the replica of an on-demand model tell each other."""

from typing import Literal

from msgspec import Struct

Order = Literal["tell", "load", "unload"]


class Presence(Struct, frozen=True):
    """Where a model is once an order is carried out. A stuck one has a rank that would not end."""

    state: Literal["loaded", "unloaded", "stuck"]
    error: str | None = None  # why it is stuck, or why its workers did not start or gave up
    replica: str = ""  # differs for a replacement
