"""Streaming a file of another format into Parquet once, so that every pass has one reader."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.encoding import digest
from mahalpipe.formats.csv.needs import Needs
from mahalpipe.formats.csv.table import TextTable
from mahalpipe.formats.files.exports import typed_batches
from mahalpipe.formats.files.footers import check_unchanged, end_checksum, reading
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.job.schema import Csv

_ROW_GROUP_BYTES = 1 << 25


def convert(
    file: SourceFile,
    target: str,
    needs: Needs,
    settings: Csv,
    between_blocks: Callable[[], None] = lambda: None,
    preview: bool = False,
) -> None:
    """Of a text table, features become float64. Other columns stay text, and the footer says what
    they could be. A `preview` has only the first rows."""
    with reading(file):
        table = TextTable(file, needs, settings) if file.is_text else None
        batches: Any = table.batches(preview) if table else typed_batches(file, preview)
        schema = (table or batches).schema
        with pq.ParquetWriter(
            target,
            schema,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer:
            pending: list[pa.RecordBatch] = []
            n_bytes = 0
            for batch in batches:
                between_blocks()
                pending.append(batch)
                n_bytes += batch.get_total_buffer_size()
                if n_bytes >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(pending))
                    pending = []
                    n_bytes = 0
            if pending:
                writer.write_table(pa.Table.from_batches(pending))
            source = [end_checksum(file), digest(needs, settings.model_dump())]
            notes = {"mahalpipe.csv": table and table.notes(), "mahalpipe.source": source}
            writer.add_key_value_metadata({key: json.dumps(each) for key, each in notes.items()})
    check_unchanged(file)
