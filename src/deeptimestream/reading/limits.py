"""Sizes far above real use, past which input is refused before it can fill the memory."""

MAX_LINE_BYTES = 4 << 20
MAX_COLUMNS = 2_000
MAX_CELL_VALUES = 1_000
MAX_PREAMBLE_LINES = 100
MAX_ID_LENGTH = 1_000
MAX_SIDE_COLUMN_BYTES = 1 << 30
MAX_WORKBOOK_BYTES = 1 << 30  # unpacked
MAX_EMPTY_CELLS = 5_000_000  # in a spreadsheet, unless a tenth as many are filled
MAX_VECTOR_SIZE = 8_192
MAX_WEIGHT = 1_000_000_000
MAX_TARGETS = 8
MAX_OUTCOMES = 8
MAX_POSITIONS = 10_000
