"""Sizes far above real use, past which input is refused before it can fill the memory."""

MAX_LINE_BYTES = 4 << 20
MAX_COLUMNS = 2_000
MAX_CELL_VALUES = 1_000
MAX_PREAMBLE_LINES = 100
