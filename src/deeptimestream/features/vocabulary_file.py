"""A model's vocabularies as a Parquet file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from deeptimestream.features.entities import Vocabularies
from deeptimestream.features.vocabulary import FieldVocabulary, Vocabulary
from deeptimestream.log.files import migrated_ids

_COLUMNS = {
    "categorical": "values",
    "multi": "values",
    "numeric": "quantiles",
    "vector": "components",
}


def save_vocabularies(vocabularies: Vocabularies, path: Path) -> None:
    """A row for each field, with its known values, its quantiles or its components."""
    fields = [(table, field) for table, known in vocabularies.items() for field in known.fields]

    def lists(column: str, kind: pa.DataType) -> pa.Array:
        parts = [f.values if _COLUMNS[f.kind] == column else pa.array([], kind) for _, f in fields]
        return pa.LargeListArray.from_arrays(
            np.cumsum([0, *map(len, parts)]), pa.concat_arrays([part.cast(kind) for part in parts])
        )

    columns = {
        "table": [table for table, _ in fields],
        "name": [field.name for _, field in fields],
        "kind": [field.kind for _, field in fields],
        "values": lists("values", pa.string()),
        "quantiles": lists("quantiles", pa.float64()),
        "components": lists("components", pa.list_(pa.float64())),
    }
    pq.write_table(pa.table(columns), path)


def load_vocabularies(path: Path) -> Vocabularies:
    stored = pq.ParquetFile(path).read()
    fields: dict[str, list[FieldVocabulary]] = {}
    for row, field in enumerate(stored.select(["table", "name", "kind"]).to_pylist()):
        values = stored[_COLUMNS[field["kind"]]][row].values
        if field["table"] == "item_id":
            values = migrated_ids(values)
        fields.setdefault(field["table"], []).append(
            FieldVocabulary(field["name"], field["kind"], values)
        )
    return {table: Vocabulary(each) for table, each in fields.items()}
