"""How a log's files are read, and what their columns turned out to be."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["categorical", "numeric", "multi"]


class Schema(BaseModel):
    """What was understood of a log. A model keeps it, to read later files the same way."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    labelled: bool = False
    context: dict[str, Kind] = {}
    user_attributes: dict[str, Kind] = {}
    item_attributes: dict[str, Kind] = {}
    timezone: str = "UTC"
