"""Reading table files: delimited text, Excel, Parquet and JSON lines."""
